"""A resumable operation finishes, and never tells its client to pay again."""

import asyncio
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from django.http import JsonResponse
from django.views.generic import UpdateView
from rest_framework.generics import GenericAPIView
from rest_framework.response import Response

from django_idempotency import current, exceptions, idempotent, once, presets
from django_idempotency.models import Record, Reservation
from tests.app.models import Entry
from tests.contract.adapters import ADAPTERS
from tests.support.api import Caller, let_time_pass, refusal, replayed
from tests.support.checkout import fail, resumable, stalled, write
from tests.support.concurrency import PATIENCE, in_thread


@pytest.fixture
def policy():
    return presets.RESUMABLE


def test_it_stops_before_a_provider_forgets_its_keys(serve, alice):
    handler = serve(lambda request: fail())
    alice.post()
    let_time_pass(hours=5, minutes=1)
    assert (refusal(alice.post()), handler.runs) == ((503, "indeterminate"), 1)
    attempt = resumable(lambda op: fail())
    with pytest.raises(TimeoutError):
        attempt()
    let_time_pass(hours=5, minutes=1)
    with pytest.raises(exceptions.Indeterminate):
        attempt()


@pytest.mark.parametrize(
    ("where", "is_final"), [("outside", False), ("first step", True), ("after a key", False)]
)
def test_a_client_error_after_a_takeover(adapter, serve, alice, where, is_final):
    def decline():
        raise ADAPTERS[adapter].bad_request("Sold out.")

    def retry(request):
        if where == "after a key":
            request.idempotency.downstream_key("charge")
        return decline() if where == "outside" else current().step("a", decline, mode="receipt")

    handler = serve(lambda request: [request.idempotency.downstream_key("charge"), fail()])
    alice.post()
    handler.act = retry
    assert alice.post().status_code == (400 if is_final else 500)
    assert Reservation.objects.interrupted().exists() != is_final


@pytest.mark.parametrize("is_providers_answer", [False, True])
def test_a_returned_client_error_after_a_takeover(adapter, serve, alice, is_providers_answer):
    def retry(request):
        if is_providers_answer:
            request.idempotency.downstream_key("charge")
        return Response({}, 400)

    handler = serve(lambda request: [request.idempotency.downstream_key("charge"), fail()])
    alice.post()
    handler.act = retry
    assert alice.post().status_code == (400 if is_providers_answer else 500)
    assert Reservation.objects.interrupted().exists() != is_providers_answer


@pytest.mark.parametrize("status", [408, 429])
def test_a_status_that_asks_for_a_retry_is_not_final(adapter, serve, alice, status):
    def checkout(request):
        request.idempotency.step("charge", write, mode="reservation")
        return Response({}, status if handler.runs == 1 else 201)

    handler = serve(checkout)
    assert [alice.post().status_code for _ in range(3)] == [status, 201, 201]
    assert (handler.runs, Entry.objects.count()) == (2, 1)


def side_by_side(op):
    entered, released = Event(), Event()
    first = in_thread(op.step, "a", lambda: [entered.set(), released.wait()], mode="resumable")
    assert entered.wait(PATIENCE)
    with ThreadPoolExecutor() as pool:
        pool.submit(op.step, "b", list, mode="resumable")
    released.set()
    first.result(PATIENCE)


async def coroutine():
    write()


def in_atomic(op):
    with transaction.atomic():
        op.step("a", list, mode="receipt")


@pytest.mark.parametrize(
    "misuse",
    [
        side_by_side,
        lambda op: [op.step("a", list, mode="receipt") for _ in range(2)],
        lambda op: op.step("a", lambda: op.step("b", list, mode="receipt"), mode="resumable"),
        lambda op: op.step("a", list, mode="recipe"),
        lambda op: op.step("a", coroutine, mode="reservation"),
        in_atomic,
    ],
    ids=["threads", "repeated", "nested", "bad_mode", "async", "atomic"],
)
def test_a_misused_step_fails_the_attempt_though_its_error_is_caught(serve, alice, misuse):
    def careless(request):
        with suppress(Exception):
            misuse(request.idempotency)
        return Response({}, 201)

    serve(careless)
    assert alice.post().status_code == 500
    assert Reservation.objects.interrupted().exists()
    assert not Reservation.objects.indeterminate().exists()


@pytest.mark.parametrize("mode", ["receipt", "reservation"])
def test_so_does_a_step_in_another_mode(mode, serve, alice):
    def careless(request):
        with suppress(ImproperlyConfigured):
            request.idempotency.step("a", write, mode="receipt")
        return Response({}, 201)

    serve(careless, mode=mode)
    assert (alice.post().status_code, replayed(alice.post())) == (500, False)


@pytest.mark.parametrize("what", ["step", "function"])
def test_mark_no_effect_after_a_time_out_does_not_vouch_for_what_is_still_running(what):
    entered, released, ended, mails = Event(), Event(), Event(), []

    def mail():
        entered.set()
        assert released.wait(PATIENCE)
        mails.append("sent")

    def send():
        try:
            if what == "step":
                return current().step("mail", mail, mode="reservation")
            return once("mail", key=lambda: 1, mode="reservation")(mail)()
        finally:
            ended.set()

    async def expire(limit):
        await asyncio.to_thread(entered.wait, PATIENCE)
        limit.reschedule(0)

    async def impatient(op):
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as limit:
                clock = asyncio.create_task(expire(limit))
                await sync_to_async(send)()
        await clock
        current().mark_no_effect()
        released.set()
        await asyncio.to_thread(ended.wait, PATIENCE)
        fail()

    attempt = resumable(lambda op: send())
    with pytest.raises(TimeoutError):
        attempt(async_to_sync(impatient))
    attempt()
    assert mails == ["sent"]


@pytest.mark.parametrize("step_mode", ["receipt", "reservation", "resumable"])
@pytest.mark.parametrize("base", [GenericAPIView, UpdateView])
def test_a_step_that_takes_the_object_out_of_the_queryset(mount, base, step_mode):
    class Checkout(base):
        queryset, permission_classes = Entry.objects.filter(archived=False), []

        def post(self, request, pk):
            def close():
                return Entry.objects.filter(pk=self.get_object().pk).update(archived=True)

            request.idempotency.step("close", close, mode=step_mode)
            request.idempotency.step("charge", charges.pop(0), mode="resumable")
            return JsonResponse({}, status=201)

    charges, address = [fail, list], f"/x/{write()}"
    mount(idempotent(presets.RESUMABLE)(Checkout), "x/<int:pk>")
    responses = [Caller().post(path=address) for _ in range(3)]
    assert [(each.status_code, replayed(each)) for each in responses] == [
        *((500, False), (201, False), (201, True))
    ]


def test_a_step_that_is_slower_than_the_lease_finishes_in_the_end():
    attempt = resumable(lambda op: "unreached")

    def slow(stall):
        return attempt(lambda op: op.step("slow", lambda: stall() or "done", mode="resumable"))

    with stalled(slow):
        let_time_pass(minutes=12)
        with stalled(slow):
            let_time_pass(minutes=12)
            with stalled(slow) as third:
                let_time_pass(minutes=12)
                with pytest.raises(exceptions.InProgress):
                    attempt()
    assert third.result() == "done"


@pytest.mark.any_database
def test_a_resume_holds_one_result_at_a_time():
    def export(op, then):
        for number in range(20):
            op.step(str(number), lambda: "x" * 200_000, mode="receipt")
        return then()

    attempt = resumable(lambda op: export(op, list))
    with pytest.raises(TimeoutError):
        attempt(lambda op: export(op, fail))
    tracemalloc.start()
    try:
        attempt()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * 200_000


@pytest.mark.slow
def test_a_thousand_steps_take_little_room_and_resume_in_order(postgresql):
    def many(op, then):
        return [op.step(f"item {n}", lambda n=n: n, mode="receipt") for n in range(1000)], then()

    def size():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_total_relation_size(%s)", [Record._meta.db_table])
            return cursor.fetchone()[0]

    before, attempt = size(), resumable(lambda op: many(op, list))
    with pytest.raises(TimeoutError):
        attempt(lambda op: many(op, fail))
    assert size() - before < 3_000_000
    assert attempt()[0] == list(range(1000))
