"""Recognises DRF's views and requests. Importing them needs the settings, so that waits."""

from typing import Any

from django.core.exceptions import ImproperlyConfigured


def require_drf_view(cls: type) -> None:
    from rest_framework.views import APIView

    if not issubclass(cls, APIView):
        raise ImproperlyConfigured(
            f"{cls.__name__} is not a DRF view, so it cannot be made idempotent. "
            "Derive it from APIView."
        )


def request_among(*candidates: object) -> Any:
    """The request that a DRF view is handling, or None."""
    from rest_framework.request import Request

    request: Any = next((each for each in candidates if isinstance(each, Request)), None)
    return request if request is not None and "view" in request.parser_context else None
