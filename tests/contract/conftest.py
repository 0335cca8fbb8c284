"""Every test here runs for each adapter, in each mode, with ATOMIC_REQUESTS on and off."""

import pytest

from django_idempotency import Policy
from tests.support.api import Handler, create

from .adapters import ADAPTERS


@pytest.fixture(params=ADAPTERS)
def adapter(request):
    return ADAPTERS[request.param]


@pytest.fixture
def policy(mode):
    return Policy(mode=mode)


@pytest.fixture
def serve(adapter, policy, atomic_requests, mount):
    """Mount a protected handler at /x/ and below. Keywords override the policy's fields."""
    if atomic_requests and not adapter.allows_atomic_requests:
        pytest.skip("Django serves no such view under ATOMIC_REQUESTS")

    def add(act=create, **fields):
        handler = Handler(act)
        view = adapter.protect(handler, policy.replace(**fields))
        mount(view, "x/<path:rest>")
        mount(view)
        return handler

    return add
