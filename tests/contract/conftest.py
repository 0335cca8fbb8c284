"""Every test here runs for each adapter, in each mode, with ATOMIC_REQUESTS on and off."""

import pytest
from django.db import connection

from django_idempotency import Policy
from tests.support.api import Handler, create

from .adapters import ADAPTERS


def is_left_to_another_database(item):
    """DRF's cases run on every database. The rest are shared out, to keep a run short."""
    case = item.callspec.params if hasattr(item, "callspec") else {}
    if case.get("adapter", "drf") == "drf" or "side_by_side" in item.fixturenames:
        return False
    return case.get("atomic_requests") == (connection.vendor == "sqlite")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("whole_contract"):
        config.hook.pytest_deselected(items=[*filter(is_left_to_another_database, items)])
        items[:] = [item for item in items if not is_left_to_another_database(item)]


@pytest.fixture(params=ADAPTERS)
def adapter(request):
    return ADAPTERS[request.param]


@pytest.fixture(params=["receipt", "reservation", "resumable"])
def mode(request):
    return request.param


@pytest.fixture
def policy(mode):
    return Policy(mode=mode, required=mode == "resumable")


@pytest.fixture
def in_transaction(mode, atomic_requests):
    """Whether one is around the handler."""
    return mode == "receipt" or (atomic_requests and mode == "reservation")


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
