"""One call cannot harm another."""

from contextvars import ContextVar

from django.utils import timezone, translation

from django_idempotency.maintenance import run_due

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
