"""What must be right in a project that has chosen nothing."""

import pytest

from django_idempotency import Policy
from tests.contract.adapters import ADAPTERS
from tests.support.api import Handler, create


@pytest.fixture(params=["receipt", "reservation", "resumable"])
def mode(request):
    return request.param


@pytest.fixture
def policy(request):
    mode = request.getfixturevalue("mode") if "mode" in request.fixturenames else "reservation"
    return Policy(mode=mode, required=mode == "resumable")


@pytest.fixture(params=ADAPTERS)
def adapter(request):
    return request.param


@pytest.fixture
def serve(request, policy, mount):
    """Mount a protected handler at /x/, in the test's adapter if it has one."""
    name = request.getfixturevalue("adapter") if "adapter" in request.fixturenames else "drf"

    def add(act=create, policy=policy, **fields):
        handler = Handler(act)
        mount(ADAPTERS[name].protect(handler, policy.replace(**fields)))
        return handler

    return add
