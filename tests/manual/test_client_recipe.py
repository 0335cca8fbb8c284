"""`post_once` follows the table above it, over real HTTP. Its pauses move the records' clock."""

from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from types import SimpleNamespace

import pytest

from django_idempotency import current, presets
from django_idempotency.models import Record
from django_idempotency.testing import advance
from tests.app.models import Entry
from tests.manual.test_docs import example
from tests.support.api import KEY, create, replayed, returning
from tests.support.checkout import fail, resumable
from tests.support.live import live_server

pytestmark = pytest.mark.any_database


@pytest.fixture
def pauses():
    return []


@pytest.fixture
def connect(alice, pauses):
    def sleep(seconds):
        pauses.append(seconds)
        advance(timedelta(seconds=seconds))

    names = example("docs/clients.md", "def post_once")
    names["time"] = SimpleNamespace(sleep=sleep, monotonic=lambda: sum(pauses))

    @contextmanager
    def connected(*wrap):
        with live_server(*wrap) as url:
            yield lambda key=KEY: names["post_once"](
                f"{url}/x/", {"amount": 10}, alice.token.key, key
            )

    return connected


def first_then(first, later):
    calls = count()
    return lambda request: (later if next(calls) else first)(request)


@pytest.mark.parametrize("first", [lambda request: fail(), returning(503), returning(429)])
def test_it_retries_what_a_receipt_rolled_back(serve, connect, first):
    serve(first_then(first, create), presets.RECEIPT)
    with connect() as post:
        assert (post().status_code, Entry.objects.count()) == (201, 1)


def test_it_gets_the_replay_of_a_response_that_was_cut_off(serve, connect):
    def cutting_the_first(application):
        def cut(environ, start_response):
            response = application(environ, lambda *args: None)
            response.close()
            start_response("201 Created", [("Content-Length", "99")])
            return [b"{"]

        answers = iter([cut])
        return lambda *args: next(answers, application)(*args)

    serve(policy=presets.RECEIPT)
    with connect(cutting_the_first) as post:
        assert (replayed(post().headers), Entry.objects.count()) == (True, 1)


@pytest.mark.parametrize(
    ("act", "status", "retries"),
    [(returning(429), 429, 1), (lambda request: fail(), 503, 1), (returning(400), 400, 0)],
    ids=["a replayed 429", "indeterminate", "a client error"],
)
def test_it_stops_at_a_final_answer(serve, connect, pauses, act, status, retries):
    handler = serve(act)
    with connect() as post:
        assert (post().status_code, handler.runs, len(pauses)) == (status, 1, retries)


def test_it_outlasts_a_killed_workers_lease(serve, connect, alice, pauses):
    serve(first_then(lambda request: fail(), create), mode="resumable", required=True)
    alice.post(headers={"Host": "127.0.0.1"})
    record = Record.objects.get()
    Record.objects.update(failure="", abandon_at=record.created_at + record.abandon_after)
    with connect() as post:
        assert (post().status_code, Entry.objects.count()) == (201, 1)
    assert sum(pauses) > 290


def test_it_gives_up_without_a_verdict(serve, connect):
    serve(returning(503), presets.RECEIPT)
    with connect() as post, pytest.raises(TimeoutError, match="same key"):
        post()


def test_it_pays_once_from_a_step_that_runs_twice(serve, connect):
    def pay(ending):
        post(current().downstream_key())
        return ending()

    serve(policy=presets.RECEIPT)
    attempt = resumable(lambda op: op.step("pay", lambda: pay(fail), mode="resumable"))
    with connect() as post:
        with pytest.raises(TimeoutError):
            attempt()
        attempt(lambda op: op.step("pay", lambda: pay(int), mode="resumable"))
    assert Entry.objects.count() == 1
