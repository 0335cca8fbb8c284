"""`once`: keys, arguments, results, refusals and transactions."""

import enum
import inspect
import pickle
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, transaction
from django.http import Http404
from rest_framework.response import Response

from django_idempotency import current, exceptions, maintenance, once, reconciliation
from django_idempotency.models import Record, Reservation
from tests.app.models import Entry
from tests.support.api import KEY, let_time_pass
from tests.support.checkout import A_WHILE, fail, stalled, write
from tests.support.concurrency import PATIENCE, at_once, die, start_process


@pytest.fixture(params=["receipt", "reservation", "resumable"])
def mode(request):
    return request.param


def function(body=write, mode="receipt", name="task", **options):
    """One key, whatever the arguments."""
    options = {"key": lambda *args, **kwargs: "k", **options}
    return once(name, mode=mode, **options)(lambda a=1, b=2: body())


def test_a_later_call_gives_the_stored_result(mode, events):
    task = function(mode=mode)
    assert task.record() is None
    assert task() == task() == Entry.objects.get().pk
    record = task.record()
    assert (record.view_name, record.key, record.mode) == ("task", "k", mode)
    assert record == Reservation.objects.get()
    assert [(name, event.mode) for name, event in events] == [
        ("completed", mode),
        ("replayed", mode),
    ]


def test_simultaneous_calls_run_once(mode):
    task = function(mode=mode, wait=A_WHILE)
    assert at_once(*[task] * 6) == [Entry.objects.get().pk] * 6


def test_the_name_is_the_identity():
    assert function(name="a")() == function(name="a")() != function(name="b")()


def test_no_request_can_name_its_record(serve, alice):
    serve(scope=lambda request: "task")
    function()()
    assert (alice.post(key="k").status_code, Entry.objects.count()) == (201, 2)


class Kind(str, enum.Enum):  # noqa: UP042 (the spelling whose str() is its name)
    CARD = "card"


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (42, "42", True),
        (UUID(KEY), KEY.upper(), True),
        (date(2026, 1, 2), "2026-01-02", True),
        (Kind.CARD, "card", True),
        ((1, "a"), ("1", "a"), True),
        ("a\0", "a\0", True),
        ("Abc", "abc", False),
        (("a", "b"), "a, b", False),
        ("x" * 5000 + "a", "x" * 5000 + "b", False),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_keys_parts_compare_as_text(one, other, same):
    task = function(key=lambda key: key, fingerprint=lambda key: None)
    assert (task(one) == task(other)) == same


@pytest.mark.parametrize("key", [None, "", True, datetime.now(UTC), (), (1, None), [1], 1.5])
def test_an_unusable_key(key):
    with pytest.raises(ValueError, match="key= must give"):
        function(key=lambda: key)()
    assert not Entry.objects.exists()


def test_arguments_are_compared_by_name_and_never_stored(mode):
    task = function(mode=mode)
    assert task("secret") == task(a="secret") == task("secret", 2) == task(b=2, a="secret")
    with pytest.raises(exceptions.Conflict):
        task("secret", 3)
    assert "secret" not in str(Record.objects.values().get())


def test_a_model_counts_as_its_label_and_primary_key(alice):
    entry, task = Entry.objects.create(pk=alice.user.pk), function(lambda: 1)
    assert task([{"of": entry}]) == task([{"of": Entry(pk=entry.pk, amount=5)}])
    with pytest.raises(exceptions.Conflict):
        task([{"of": alice.user}])


@pytest.mark.parametrize("argument", [object(), {1, 2}, Entry(), [lambda: 1]])
def test_an_argument_that_cannot_be_compared(argument):
    with pytest.raises(TypeError, match="fingerprint="):
        function()(argument)
    assert not Record.objects.exists()


def test_self_is_an_argument_like_any_other():
    class Service:
        @once("pay", key=lambda self, n: n, fingerprint=lambda self, n: n, mode="receipt")
        def pay(self, n):
            return write()

    assert Service().pay(1) == Service().pay(1)
    assert Service.pay.record(None, 1).view_name == "pay"
    assert list(inspect.signature(Service.pay).parameters) == ["self", "n"]


def test_a_result_comes_back_with_its_types():
    typed = [Decimal("1.10"), UUID(KEY), date(2026, 1, 2), datetime(2026, 1, 2, 3, tzinfo=UTC)]
    plain = [None, True, 1, 1.0, "\0\ud800é", {"$type": "decimal", "value": Decimal(1)}]
    task = function(lambda: {"typed": tuple(typed), "plain": plain})
    assert repr(task()) == repr(task()) == repr({"typed": typed, "plain": plain})


@pytest.mark.parametrize(
    ("result", "why"),
    [(Entry(pk=1), "primary key"), (b"", "bytes"), ({1: 2}, "strings"), (float("nan"), "float")],
)
def test_any_other_result_fails_a_receipt(result, why):
    with pytest.raises(TypeError, match=why):
        function(lambda: [result], "receipt")()
    assert not Record.objects.exists()


def test_a_result_that_is_too_large_is_delivered_once(mode, settings):
    settings.IDEMPOTENCY_MAX_RESPONSE_BYTES = 10
    task = function(lambda: "x" * 20, mode)
    assert task() == "x" * 20
    with pytest.raises(exceptions.ResultGone):
        task()


@pytest.mark.parametrize("error", [KeyError, Http404, SystemExit])
def test_whatever_it_raises_is_a_failure(mode, error):
    def body():
        write()
        raise error

    with pytest.raises(error):
        function(body, mode)()
    assert Entry.objects.count() == (mode != "receipt")
    if mode == "reservation":
        with pytest.raises(exceptions.Indeterminate):
            function(mode=mode)()
    else:
        assert function(mode=mode)()


def test_after_a_kill(mode):
    start_process(function(lambda: die(write()), mode)).join(PATIENCE)
    task = function(mode=mode)
    if mode != "receipt":
        with pytest.raises(exceptions.InProgress):
            task()
        let_time_pass(minutes=6)
    if mode == "reservation":
        with pytest.raises(exceptions.Indeterminate):
            task()
        reconciliation.complete(task.record(), result=Decimal("1.5"), note="It was paid.")
    assert task() == (Decimal("1.5") if mode == "reservation" else Entry.objects.latest("pk").pk)


def test_a_transient_error_in_a_receipt_is_retryable():
    def deadlock():
        raise OperationalError

    with pytest.raises(exceptions.Unavailable) as raised:
        function(deadlock)()
    assert isinstance(raised.value.__cause__, OperationalError)


def test_a_refusal_is_announced_and_survives_pickling(events):
    with (
        stalled(lambda stall: function(stall, "reservation")()),
        pytest.raises(exceptions.Retryable) as raised,
    ):
        function(mode="reservation")()
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), copy.code) == (exceptions.InProgress, "idempotency_in_progress")
    assert str(copy) == str(raised.value)
    assert (events[0][0], events[0][1].reason) == ("refused", copy.code)


def test_an_inner_refusal_is_never_the_outer_ones(mode):
    inner = function(name="inner")
    inner(1)
    with pytest.raises(RuntimeError) as raised:
        function(lambda: inner(5), mode)()
    assert isinstance(raised.value.__cause__, exceptions.Conflict)


def test_an_inner_refusal_is_a_views_failure(mode, serve, alice):
    inner = function(name="inner")
    inner(1)
    serve(lambda request: inner(5))
    assert alice.post().status_code == 500


def test_a_receipt_stands_or_falls_with_the_open_transaction():
    task = function()
    with transaction.atomic():
        task()
        transaction.set_rollback(True)
    with transaction.atomic():
        with pytest.raises(TimeoutError):
            function(lambda: [write(), fail()])()
        assert task() == task()
    assert (Entry.objects.count(), Record.objects.count()) == (1, 1)


@pytest.mark.parametrize("alias", ["default", "other"])
def test_a_transaction_that_it_cannot_join(mode, alias):
    if (mode, alias) == ("receipt", "default"):
        pytest.skip("it joins that one")
    with transaction.atomic(alias), pytest.raises(ImproperlyConfigured, match=repr(alias)):
        function(mode=mode)()
    assert not Entry.objects.exists()


@pytest.mark.django_db
def test_a_tests_own_transaction_does_not_count(mode):
    task = function(mode=mode)
    assert task() == task()


def test_using_gets_the_arguments(mode, settings):
    settings.IDEMPOTENCY_DATABASES = ["default", "other"]
    task = function(lambda: 1, mode, using=lambda alias: alias)
    task("other")
    assert (task.record("default"), task.record("other")._state.db) == (None, "other")


def test_retention(mode):
    task = function(mode=mode, retention=timedelta(hours=1))
    first = task()
    let_time_pass(hours=2)
    assert task() != first
    let_time_pass(hours=2)
    assert maintenance.purge_expired().deleted == 1


def test_current_is_the_innermost_operation(serve, alice):
    def act(request):
        inner = function(lambda: [current().note(seen=1), current().key])()
        return Response([current() is request.idempotency, inner[1], current().key])

    serve(act)
    assert alice.post().json() == [True, "k", KEY]
    assert function().record().notes == {"seen": 1}
    with pytest.raises(LookupError):
        current()


def test_async_code_calls_it_through_sync_to_async(mode):
    task = function(mode=mode)
    assert async_to_sync(sync_to_async(task))() == task()


async def coroutine():
    pass


def generator():
    yield


@pytest.mark.parametrize("target", [coroutine, generator])
def test_what_returns_before_its_work_is_refused(target):
    with pytest.raises(ImproperlyConfigured, match="async_to_sync"):
        once("task", key=str, mode="receipt")(target)


@pytest.mark.parametrize("bad", [{"mode": "once"}, {"name": ""}, {"key": "id"}, {"wait": 5}])
def test_a_bad_argument_fails_when_decorating(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        function(**bad)
