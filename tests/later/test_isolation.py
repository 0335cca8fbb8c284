"""One call cannot harm another."""

from contextvars import ContextVar
from datetime import timedelta

from django.utils import timezone, translation

from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall

from .functions import receipt

tenant = ContextVar("tenant", default=None)


def test_each_call_starts_clean(function, body, settings):
    seen = []

    def act():
        seen.append(
            [translation.get_language(), timezone.get_current_timezone_name(), tenant.get()]
        )
        translation.activate("de")
        timezone.activate("Asia/Tokyo")
        tenant.set("acme")

    body.act = act
    function.later("first")
    function.later("second")
    with translation.override("fr"):
        run_due()
        assert translation.get_language() == "fr"
    assert seen == [[settings.LANGUAGE_CODE, settings.TIME_ZONE, None]] * 2


def test_failed_calls_that_are_due_again_hold_up_no_other(body):
    def act():
        if len(body.runs) == 25:
            QueuedCall.objects.filter(attempts=1).update(due_at=timezone.now() - timedelta(days=1))
        raise TimeoutError

    body.act = act
    for key in range(50):
        receipt.later(key)
    assert run_due() == 50
    assert set(QueuedCall.objects.values_list("attempts", flat=True)) == {1}
