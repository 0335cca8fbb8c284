"""Whatever listens to an operation cannot change how it ends."""

import logging
from functools import partial

import pytest
from django.db import transaction

from django_idempotency import signals
from tests.support.api import create, replayed
from tests.support.checkout import fail, resumable


def test_a_broken_receiver_that_is_not_a_plain_function(mode, serve, alice):
    def count(metric, **kwargs):
        raise ConnectionError

    @transaction.atomic
    def act(request):
        transaction.on_commit(lambda: sent.append("mail"))
        return create(request)

    sent, receiver = [], partial(count, "writes")
    serve(act)
    signals.completed.connect(receiver)
    signals.replayed.connect(receiver)
    try:
        first, retry = alice.post(), alice.post()
    finally:
        signals.completed.disconnect(receiver)
        signals.replayed.disconnect(receiver)
    assert (first.status_code, retry.status_code, sent) == (201, 201, ["mail"])
    assert replayed(retry)


def test_a_broken_log_filter_does_not_replace_the_error_of_a_function(monkeypatch):
    def broken(record):
        raise KeyError

    monkeypatch.setattr(logging.getLogger("django_idempotency"), "filters", [broken])
    with pytest.raises(TimeoutError):
        resumable(lambda op: fail())()
