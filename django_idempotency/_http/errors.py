"""The exceptions that Django itself answers with a 4xx."""

from typing import Any

from django.core import exceptions
from django.http import Http404, HttpResponseBase
from django.http.multipartparser import MultiPartParserError
from django.urls import get_resolver, get_urlconf

BAD_REQUESTS = (MultiPartParserError, exceptions.BadRequest, exceptions.SuspiciousOperation)
_STATUSES = {Http404: 404, exceptions.PermissionDenied: 403}
CLIENT_ERRORS = (*BAD_REQUESTS, *_STATUSES)
_FORM_TOO_LARGE = (
    exceptions.RequestDataTooBig,
    exceptions.TooManyFieldsSent,
    exceptions.TooManyFilesSent,
)


def response_for(request: Any, error: Exception) -> HttpResponseBase:
    """The response of the project's `handler400`, `handler403` or `handler404`."""
    if isinstance(error, _FORM_TOO_LARGE):
        request._mark_post_parse_error()  # As Django does: reading the form would raise again.
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 400)
    handler: Any = get_resolver(get_urlconf()).resolve_error_handler(status)
    return handler(request, exception=error)
