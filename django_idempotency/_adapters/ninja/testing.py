"""Ninja's own test client skips Django's handlers, and hands over a request with parts missing."""

from io import BytesIO
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest

from ..._http.fingerprints import FORM


def complete_test_request(request: Any) -> None:
    if not issubclass(type(request), HttpRequest):
        raise ImproperlyConfigured(
            "This version of django-ninja's TestClient sends a mock, which has no fingerprint. "
            "Test an idempotent operation with django.test.Client, or upgrade django-ninja."
        )
    if hasattr(request, "_stream"):
        return
    request.META = {
        "SERVER_NAME": "testserver",
        "SERVER_PORT": "80",
        "QUERY_STRING": request.GET.urlencode(),
        "CONTENT_TYPE": FORM if request.POST else "application/json",
        **{name.upper(): value for name, value in request.META.items()},
    }
    request._body = request._body or request.POST.urlencode().encode()
    request._stream, request._read_started = BytesIO(request._body), True
