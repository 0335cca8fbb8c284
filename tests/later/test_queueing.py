from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from django.db.transaction import TransactionManagementError
from django.test.utils import CaptureQueriesContext
from rest_framework.exceptions import ValidationError
from rest_framework.response import Response

from django_idempotency import Policy, current, once, presets
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall, Record, Reservation
from tests.app.models import Entry
from tests.support.api import OTHER_KEY, create, replayed
from tests.support.checkout import resumable as operation
from tests.support.encryption import NEW_KEY, OLD_KEY, SECRET, reencrypt

from .functions import brief_receipt, inner, receipt, run_after, sharded, the_call, two


def queue_and_create(request):
    receipt.later(request.idempotency.key)
    return create(request)


def test_a_call_runs_only_when_a_worker_comes(function, body):
    assert function.later(7) is None
    call = the_call()
    assert (call.key, call.attempts, call.failure, body.runs) == ("7", 0, "", [])
    assert (run_due(), run_due()) == (1, 0)
    assert function(7) == Entry.objects.get().pk
    assert not QueuedCall.objects.exists()


def test_a_call_commits_with_its_request_and_a_replay_queues_nothing(serve, alice, atomic_requests):
    serve(queue_and_create, presets.RECEIPT)
    assert alice.post().status_code == 201
    assert replayed(alice.post())
    assert the_call().parent == Record.objects.get()


def test_a_call_rolls_back_with_its_receipt(serve, alice):
    rolling_back = presets.RECEIPT.replace(commit_client_errors=False)
    serve(lambda request: Response(receipt.later(1), status=400), rolling_back)
    assert alice.post().status_code == 400
    assert not QueuedCall.objects.exists()


def test_queueing_adds_one_insert_to_a_receipt(serve, alice):
    handler = serve(create, presets.RECEIPT)
    with CaptureQueriesContext(connection) as without:
        alice.post()
    before = [query["sql"] for query in without]
    handler.act = queue_and_create
    with CaptureQueriesContext(connection) as queries:
        alice.post(key=OTHER_KEY)
    assert not any("queuedcall" in sql for sql in before)
    assert [q["sql"].split()[0] for q in queries if "queuedcall" in q["sql"]] == ["INSERT"]
    assert len(queries) == len(before) + 1


def test_arguments_come_back_with_their_types(body):
    given = [Decimal("1.10"), uuid4(), date(2030, 1, 2), datetime(2030, 1, 2, tzinfo=UTC), "ã\0"]
    receipt.later(1, *given, self={"$type": [None, 1.5]}, delay=True)
    run_due()
    assert body.runs == [((1, *given), {"self": {"$type": [None, 1.5]}, "delay": True})]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((1, Entry(pk=1)), TypeError, "primary key"),
        ((1, {1, 2}), TypeError, "set cannot be stored"),
        ((1, 2, 3), TypeError, "too many"),
        ((), TypeError, "missing"),
        ((1, "x" * 1024 * 1024), ValueError, "1048576 bytes"),
        ((None,), ValueError, "key= must"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, words):
    with pytest.raises(error, match=words):
        two.later(*arguments)
    assert not QueuedCall.objects.exists()


@pytest.mark.parametrize(
    ("delay", "error"),
    [(60, TypeError), (timedelta(seconds=-1), ValueError), (timedelta(hours=2), ValueError)],
)
def test_bad_delays_are_refused(delay, error):
    with pytest.raises(error, match=r"delay|timedelta"):
        brief_receipt.after(delay, 1)


def test_a_delayed_call_waits():
    receipt.after(timedelta(hours=1), 1)
    assert (run_after(minutes=59), run_after(minutes=1), Entry.objects.count()) == (0, 1, 1)


def test_a_function_that_no_worker_could_import_is_refused():
    local = once("local", key=str, mode="receipt")(lambda key: None)
    with pytest.raises(ImproperlyConfigured, match="top level"):
        local.later(1)


def test_one_key_has_one_effect_however_it_comes():
    two.later(1, ())
    two.later(one=1)
    two(1, ())
    assert (run_due(), Entry.objects.count(), QueuedCall.objects.count()) == (2, 1, 0)


def test_arguments_are_encrypted_and_follow_a_new_key(settings, body):
    receipt.later(1, SECRET)
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [OLD_KEY]
    receipt.later(2, SECRET)
    assert QueuedCall.objects.filter(arguments__contains=SECRET).get().key == "1"
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [NEW_KEY, OLD_KEY]
    assert "Encrypted 2 of 2" in reencrypt()
    assert not QueuedCall.objects.filter(arguments__contains=SECRET)
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [OLD_KEY]
    assert (run_due(), body.runs, Record.objects.count()) == (2, [], 0)
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [NEW_KEY]
    run_after(minutes=1)
    assert sorted(args for args, _ in body.runs) == [(1, SECRET), (2, SECRET)]


# Databases


def test_a_call_is_stored_and_run_on_its_shard(shards):
    sharded.later(1, "other")
    assert (QueuedCall.objects.count(), QueuedCall.objects.using("other").count()) == (0, 1)
    assert run_due() == 1
    assert sharded.record(1, "other").state == "completed"


def test_a_transaction_on_another_database_is_refused(shards):
    with transaction.atomic(), pytest.raises(ImproperlyConfigured, match="using='default'"):
        sharded.later(1, "other")
    with transaction.atomic(), transaction.atomic("other"):
        sharded.later(1, "other")


@pytest.mark.parametrize("key", [OTHER_KEY, None])
def test_a_receipt_on_another_database_is_refused(shards, serve, alice, set_atomic_requests, key):
    set_atomic_requests("other")
    serve(lambda request: Response(sharded.later(1, "other")), Policy(mode="receipt"))
    alice.client_options["raise_request_exception"] = True
    with pytest.raises(ImproperlyConfigured, match="cannot commit with"):
        alice.post(key=key)


# A committed call is an effect


def test_no_effect_cannot_be_claimed_after_a_call(serve, alice, atomic_requests):
    def act(request):
        receipt.later(1)
        with suppress(TransactionManagementError):  # Under ATOMIC_REQUESTS it is yet to commit.
            current().mark_no_effect()
        return Response(status=503)

    serve(act, presets.RESERVATION)
    alice.post()
    assert the_call().parent == Reservation.objects.indeterminate().get()


def test_no_effect_raises_even_if_the_call_has_run_or_its_hook_was_skipped():
    def has_run(context):
        receipt.later(1)
        run_due()
        context.mark_no_effect()

    def was_skipped(context):
        with suppress(ZeroDivisionError), transaction.atomic():
            transaction.on_commit(lambda: 1 / 0)
            receipt.later(2)
        context.mark_no_effect()

    for act in (has_run, was_skipped):
        with pytest.raises(TransactionManagementError, match="is an effect"):
            operation(act)()


def test_a_call_that_rolled_back_is_no_effect():
    def act(context):
        with transaction.atomic():
            receipt.later(1)
            transaction.set_rollback(True)
        context.mark_no_effect()

    operation(act)()
    assert not (Record.objects.exists() or QueuedCall.objects.exists())


def test_a_client_error_after_a_call_does_not_end_a_resumable_view(serve, alice):
    def act(request):
        receipt.later(1)
        raise ValidationError

    serve(act, presets.RESUMABLE)
    assert alice.post().status_code == 500
    assert Reservation.objects.interrupted().count() == 1


# Who caused what


def test_a_record_knows_its_parent_and_children(serve, alice):
    def act(request):
        inner(1)
        current().step("queue", receipt.later, 2, mode="receipt")
        return Response()

    serve(act, presets.RESUMABLE)
    alice.post()
    run_due()
    request = Record.objects.get(kind="request")
    assert [child.view_name for child in request.children] == ["inner", "receipt"]
    assert (receipt.record(2).parent, request.parent) == (request, None)


def test_a_parent_is_found_on_another_shard(shards):
    operation(lambda context: sharded.later(1, "other"))()
    run_due()
    assert sharded.record(1, "other").parent == Record.objects.get()
