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
