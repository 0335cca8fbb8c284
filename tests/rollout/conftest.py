import pytest

from django_idempotency import signals


@pytest.fixture
def missing():
    """The events of `key_missing`."""
    sent = []

    def receive(event, **kwargs):
        sent.append(event)

    signals.key_missing.connect(receive)
    yield sent
    signals.key_missing.disconnect(receive)


@pytest.fixture
def route(settings):
    """Make these patterns the project's only ones."""

    def install(urlpatterns):
        settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": urlpatterns})

    return install
