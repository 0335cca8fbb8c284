"""A project's decorator that builds a DRF view, and copies its function's attributes onto it."""

from functools import wraps

import pytest
from rest_framework.decorators import api_view

from django_idempotency import idempotency_exempt, idempotent, presets
from tests.app.models import Entry

pytestmark = pytest.mark.any_database


def endpoint(function):
    return wraps(function)(api_view(["POST"])(function))


@pytest.mark.parametrize("decorator", [idempotent(presets.RESERVATION), idempotency_exempt])
def test_the_view_keeps_atomic_requests(mount, alice, set_atomic_requests, decorator):
    @endpoint
    @decorator
    def pay(request):
        Entry.objects.create()
        raise RuntimeError

    set_atomic_requests()
    mount(pay)
    assert (alice.post(key=None).status_code, Entry.objects.count()) == (500, 0)
