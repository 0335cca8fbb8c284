from datetime import timedelta

import pytest
from rest_framework.response import Response

from django_idempotency import presets
from django_idempotency.testing import assert_idempotent
from tests.app.models import Entry

from .functions import BY_MODE, raising, receipt, resumable
from .test_queueing import queue_and_create


@pytest.fixture
def check(serve, alice):
    def run(act, effects=Entry.objects.count, **options):
        serve(lambda request: act(request) or Response(), presets.RECEIPT)
        assert_idempotent(lambda key: alice.post(key=key), effects, **options)

    return run


@pytest.mark.parametrize("mode", ["receipt", "reservation"])
@pytest.mark.slow
def test_queued_calls_are_run_and_crashed(check, mode, body):
    check(lambda request: BY_MODE[mode].later(request.idempotency.key))
    assert len(body.runs) > 5


@pytest.mark.slow
def test_expect_says_how_many_effects_an_operation_has(check):
    with pytest.raises(AssertionError, match=r"had 2 effect\(s\), not 1"):
        check(queue_and_create)
    check(queue_and_create, expect=2)


def test_a_queued_function_that_repeats_its_effect_is_named(check):
    with pytest.raises(AssertionError, match="queued function resumable"):
        check(lambda request: resumable.after(timedelta(hours=1), request.idempotency.key))


def test_a_queued_function_that_fails_is_named(check, body):
    body.act = raising(KeyError())
    with pytest.raises(AssertionError, match="call of receipt failed: KeyError"):
        check(lambda request: receipt.later(request.idempotency.key))
