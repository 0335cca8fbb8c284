"""Every test here holds for each adapter, in each mode, with ATOMIC_REQUESTS on and off.

Without `--whole-contract`, only DRF runs them all. The others run those that are marked `seam`.
"""

import pytest
from django.db import connection

from django_idempotency import Policy
from tests.support.api import Handler, create

from .adapters import ADAPTERS

# They differ from the function views only in where the guard stands.
CLASS_TWINS = ("django_class", "async_class")


def is_left_out(item, options):
    case = item.callspec.params if hasattr(item, "callspec") else {}
    name, is_atomic = case.get("adapter", "drf"), case.get("atomic_requests")
    if is_atomic and not ADAPTERS[name].allows_atomic_requests:
        return True
    if options.whole_contract or "adapter" not in case:
        return False
    on_sqlite = connection.vendor == "sqlite"
    if name == "drf":
        return options.share and on_sqlite
    seam = item.get_closest_marker("seam")
    if not seam or any(case[parameter] != value for parameter, value in seam.kwargs.items()):
        return True
    if "side_by_side" in item.fixturenames:  # SQLite would skip its share.
        return name in CLASS_TWINS or is_atomic
    # The databases share out the cases.
    return name in CLASS_TWINS or is_atomic == on_sqlite


def pytest_collection_modifyitems(config, items):
    left_out = {item for item in items if is_left_out(item, config.option)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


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

    def add(act=create, **fields):
        handler = Handler(act)
        view = adapter.protect(handler, policy.replace(**fields))
        mount(view, "x/<path:rest>")
        mount(view)
        return handler

    return add
