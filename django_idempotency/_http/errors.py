"""The exceptions that Django itself answers with a 4xx."""

from typing import Any

from django.core import exceptions
from django.http import Http404, HttpResponseBase
from django.http.multipartparser import MultiPartParserError
from django.urls import get_resolver, get_urlconf

BAD_REQUESTS = (MultiPartParserError, exceptions.BadRequest, exceptions.SuspiciousOperation)
CLIENT_ERRORS = (*BAD_REQUESTS, Http404, exceptions.PermissionDenied)
_FORM_TOO_LARGE = (
    exceptions.RequestDataTooBig,
    exceptions.TooManyFieldsSent,
    exceptions.TooManyFilesSent,
)


def bad_request(request: Any, error: Exception) -> HttpResponseBase:
    """The response of the project's `handler400`."""
    if isinstance(error, _FORM_TOO_LARGE):
        request._mark_post_parse_error()  # As Django does: reading the form would raise again.
    handler400: Any = get_resolver(get_urlconf()).resolve_error_handler(400)
    return handler400(request, exception=error)
