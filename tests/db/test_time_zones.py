"""A record's times are right however the project treats time zones."""

from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.utils import timezone

from django_idempotency import maintenance, reconciliation
from django_idempotency.models import Reconciliation, Record
from tests.support.api import let_time_pass, replayed

MARGIN = timedelta(minutes=10)


@pytest.fixture(autouse=True, params=["naive, west", "naive, east", "zone of the database"])
def zone(request, settings, monkeypatch):
    if request.param == "zone of the database":
        monkeypatch.setitem(connection.settings_dict, "TIME_ZONE", "Asia/Tokyo")
    else:
        settings.USE_TZ = False
    # This also makes the connections forget their zone.
    settings.TIME_ZONE = "Asia/Kolkata" if "east" in request.param else "America/Sao_Paulo"
    yield
    monkeypatch.undo()


def test_times_read_as_the_projects_own(mode, serve, alice):
    serve()
    alice.post()
    record, now = Record.objects.get(), timezone.now()
    assert abs(record.created_at - now) < MARGIN
    assert abs(record.completed_at - now) < MARGIN
    assert abs(record.expires_at - now - timedelta(hours=24)) < MARGIN
    assert Record.objects.filter(created_at__range=(now - MARGIN, now + MARGIN)).exists()


def test_the_audit_trail_and_the_console_agree(make_stuck, client):
    stuck = make_stuck()
    client.force_login(User.objects.create_superuser("root"))
    page = client.get("/admin/django_idempotency/reservation/").content.decode()
    assert "0\xa0minutes" in page
    assert "\xa0hours" not in page
    reconciliation.release(stuck, note="not paid")
    assert abs(Reconciliation.objects.get().created_at - timezone.now()) < MARGIN


def test_the_table_holds_utc_as_it_always_has(serve, alice):
    if connection.vendor == "postgresql":
        pytest.skip("its columns know their zone")
    serve()
    alice.post()
    with connection.cursor() as cursor:
        cursor.execute("SELECT created_at FROM django_idempotency_record")
        (stored,) = cursor.fetchone()
    assert abs(stored.replace(tzinfo=UTC) - datetime.now(UTC)) < MARGIN


def test_records_expire_on_time(serve, alice):
    serve()
    for key in "abc":
        alice.post(key=key)
    let_time_pass(hours=23)
    assert (maintenance.purge_expired().deleted, replayed(alice.post(key="a"))) == (0, True)
    let_time_pass(hours=2)
    assert maintenance.purge_expired(batch_size=1).deleted == 3
