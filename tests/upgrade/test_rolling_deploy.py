"""The release and today's code, at work on one key at the same moment."""

import socket
from contextlib import contextmanager
from functools import partial
from uuid import uuid4

from django.db import connection

from tests.app.models import Entry
from tests.support.api import KEY
from tests.support.concurrency import PATIENCE, at_once, in_thread

# Where a duplicate waits for the database's lock, this has it give up while the first is held.
IMPATIENCE = {"sqlite": "PRAGMA busy_timeout = 0", "mysql": "SET innodb_lock_wait_timeout = 1"}


@contextmanager
def held_in_handler(project, path, key):
    """Keep a request inside its handler, after its write, for the block. Gives its future."""
    with socket.create_server(("127.0.0.1", 0)) as gate:
        gate.settimeout(PATIENCE)
        headers = {"X-Gate": str(gate.getsockname()[1])}
        future = in_thread(project.send, path, key, headers=headers)
        try:
            with gate.accept()[0]:
                yield future
        finally:
            future.result(PATIENCE)


def send_impatiently(project, path, key):
    if sql := IMPATIENCE.get(connection.vendor):
        project.evaluate("connection.cursor().execute(sql); None", sql=sql)
    try:
        return project.send(path, key)
    finally:
        project.evaluate("connection.close()")


def test_a_running_request_keeps_the_other_side_out(both, mode):
    first, second = both
    path = f"/{mode}/"
    with held_in_handler(first, path, KEY) as running:
        duplicate = send_impatiently(second, path, KEY)
    assert duplicate.outcome in ("in_progress", "unavailable")
    if connection.vendor == "postgresql":
        assert duplicate.outcome == "in_progress"
    retry = second.send(path, KEY)
    assert (retry.outcome, retry.body) == ("replayed", running.result().body)
    assert Entry.objects.count() == 1


def test_a_failure_on_one_side_is_respected_by_the_other(both, mode):
    first, second = both
    assert first.send(f"/{mode}/", KEY, headers={"X-Ending": "exception"}).status == 500
    retry = second.send(f"/{mode}/", KEY)
    assert retry.outcome == ("ran" if mode == "receipt" else "indeterminate")
    assert Entry.objects.count() == 1


def test_a_late_worker_cannot_overwrite_what_the_other_side_reconciled(both):
    worker, operator = both
    with held_in_handler(worker, "/reservation/", KEY):
        operator.let_time_pass(KEY, hours=1)
        operator.complete(KEY)
    assert [side.send("/reservation/", KEY).body for side in both] == [b'{"reconciled":true}'] * 2


def test_requests_that_start_together_make_one_effect(old, new, mode):
    for _ in range(10):
        key = str(uuid4())
        answers = at_once(*(partial(side.send, f"/{mode}/", key) for side in (old, new)))
        assert [answer.outcome for answer in answers].count("ran") == 1
        assert Entry.objects.filter(owner=key).count() == 1
