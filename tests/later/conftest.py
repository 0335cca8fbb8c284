import pytest

from . import functions


@pytest.fixture(autouse=True)
def body():
    functions.body.reset()
    return functions.body


@pytest.fixture(params=["receipt", "reservation", "resumable"])
def mode(request):
    return request.param


@pytest.fixture
def function(mode):
    return functions.BY_MODE[mode]


@pytest.fixture
def shards(settings):
    settings.IDEMPOTENCY_DATABASES = ["default", "other"]
