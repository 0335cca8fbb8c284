"""Everything that works out a record's phase agrees, whatever the record's columns hold."""

from datetime import timedelta
from itertools import product
from uuid import uuid4

import pytest
from django.db import connection
from django.utils import timezone

from django_idempotency import exceptions, once, reconciliation
from django_idempotency._engine.postgres import PHASE
from django_idempotency._phases import Phase, State, has_phase, in_phase
from django_idempotency.models import Record, Reservation

OWN_PHASES = [phase for phase in Phase if phase != Phase.BLOCKED]
TIMES = ("abandon_at", "resume_until", "completed_at", "expires_at")


@pytest.fixture
def phases():
    """By digest: a record for each state, with each of its times missing, past and to come."""
    now = timezone.now()
    moments = (None, now - timedelta(hours=1), now + timedelta(hours=1))
    records = [
        Record(
            digest=uuid4(), command_id=uuid4(), state=state, **dict(zip(TIMES, times, strict=True))
        )
        for state in State
        for times in product(moments, repeat=len(TIMES))
    ]
    Record.objects.bulk_create(records)
    # Only completing a record gives it an expiry.
    Record.objects.filter(completed_at=None).exclude(expires_at=None).delete()
    return dict(Record.objects.with_phase().values_list("digest", "phase"))


def digests(records):
    return set(records.values_list("digest", flat=True))


def test_every_record_is_in_one_phase_and_every_phase_occurs(phases):
    assert set(phases.values()) == set(OWN_PHASES)
    for phase in OWN_PHASES:
        expected = {digest for digest, its_phase in phases.items() if its_phase == phase}
        assert digests(Record.objects.filter(has_phase(phase))) == expected, phase


@pytest.mark.parametrize("phase", OWN_PHASES)
@pytest.mark.slow
def test_the_indexed_filter_misses_only_receipts_that_were_committed_halfway(phases, phase):
    records = Record.objects.exclude(state=State.COMPLETED, completed_at=None)
    assert digests(records.filter(in_phase(phase))) == digests(records.filter(has_phase(phase)))


def test_postgresqls_own_statement_agrees(postgresql, phases):
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT key_digest::text, {PHASE} FROM {Record._meta.db_table}")
        assert dict(cursor.fetchall()) == {str(digest): phase for digest, phase in phases.items()}


def test_a_functions_receipt_that_was_committed_halfway_can_be_released(postgresql):
    runs = []

    @once("job", key=lambda: "k", mode="receipt")
    def job():
        runs.append(1)
        if len(runs) == 1:
            connection.cursor().execute("COMMIT")
            raise KeyError

    with pytest.raises(KeyError):
        job()
    with pytest.raises(exceptions.Indeterminate):
        job()
    reconciliation.release(Reservation.objects.indeterminate().get(), note="It wrote nothing.")
    job()
    assert len(runs) == 2
