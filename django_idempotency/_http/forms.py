"""What an HTML form brings in place of an API client's headers."""

from django.conf import settings
from django.http import HttpRequest
from django.middleware.csrf import CSRF_SESSION_KEY

KEY_FIELD = "idempotency_key"
REFUSAL_TEMPLATE = "django_idempotency/refused.html"


def key_from_field(request: HttpRequest) -> str | None:
    return request.POST.get(KEY_FIELD)


def verified_csrf_secret(request: HttpRequest) -> str | None:
    """As the request came with it. `META["CSRF_COOKIE"]` may have been made up or rotated since."""
    if not getattr(request, "csrf_processing_done", False):
        return None
    if settings.CSRF_USE_SESSIONS:
        return request.session.get(CSRF_SESSION_KEY)
    return request.COOKIES.get(settings.CSRF_COOKIE_NAME)
