"""The release beside records that it has no notion of: functions, steps, resumable operations."""

from contextlib import suppress
from datetime import timedelta

import pytest
from rest_framework.decorators import api_view
from rest_framework.response import Response

from django_idempotency import current, idempotent, once, presets
from django_idempotency.models import Record, Reservation
from tests.app.models import Entry
from tests.support.api import KEY, let_time_pass
from tests.support.checkout import fail, stalled, write

AN_HOUR = timedelta(hours=1)


@pytest.fixture
def serve_resumable(mount, new):
    """At the path where the release has a reservation."""

    def serve(ending):
        def handle(request):
            request.META["handler_ran"] = True
            order = current().step("order", write, mode="receipt")
            return Response({"order": order, "end": ending()}, status=201)

        view = idempotent(presets.RESUMABLE, retention=AN_HOUR)(api_view(["POST"])(handle))
        mount(view, "reservation/")

    return serve


def send(project):
    return project.send("/reservation/", KEY)


def test_it_refuses_an_unfinished_operation_and_replays_a_finished_one(old, new, serve_resumable):
    def slow(stall):
        serve_resumable(lambda: [stall(), fail()])
        return send(new)

    with stalled(slow):
        assert send(old).outcome == "in_progress"
    assert send(old).outcome == "indeterminate"
    serve_resumable(lambda: None)
    finished, replay = send(new), send(old)
    assert (replay.outcome, replay.body, Entry.objects.count()) == ("replayed", finished.body, 1)


def test_its_failed_reservation_is_never_taken_over(old, new, serve_resumable):
    old.send("/reservation/", KEY, headers={"X-Ending": "exception"})
    serve_resumable(lambda: None)
    let_time_pass(hours=1)
    assert (send(new).outcome, Entry.objects.count()) == ("indeterminate", 1)


def test_it_neither_lists_nor_releases_nor_purges_them(old, new, serve_resumable):
    for mode in ("receipt", "reservation", "resumable"):
        once(mode, key=lambda: "done", mode=mode, retention=AN_HOUR)(lambda: 1)()
        with suppress(TimeoutError):
            once(mode, key=lambda: "failed", mode=mode)(fail)()
    serve_resumable(lambda: current().step("mail", fail, mode="reservation"))
    new.send("/reservation/", "blocked")
    serve_resumable(lambda: current().step("mail", lambda: 1, mode="reservation"))
    send(new)
    let_time_pass(days=2)
    before = list(Record.objects.order_by("digest").values())
    assert (len(before), Reservation.objects.indeterminate().count()) == (11, 4)

    assert old.evaluate("Reservation.objects.count() + CommandReceipt.objects.count()") == 0
    assert (old.reconcile(), old.purge()) == (set(), 0)
    assert list(Record.objects.order_by("digest").values()) == before
    assert (new.purge(), Record.objects.count()) == (4, 5)
