import pytest

from tests.support.encryption import OLD_KEY


@pytest.fixture
def use_keys(settings):
    def use(*keys):
        settings.IDEMPOTENCY_ENCRYPTION_KEYS = list(keys)
        if not keys:
            del settings.IDEMPOTENCY_ENCRYPTION_KEYS

    return use


@pytest.fixture
def encrypted(use_keys):
    use_keys(OLD_KEY)


@pytest.fixture(params=["receipt", "reservation", "resumable"])
def mode(request):
    return request.param
