"""The attempt that a request makes."""

import re
from functools import cache
from typing import Any

from .. import _ids, _settings
from .._core.attempt import Attempt
from .._core.context import IdempotencyContext
from .._core.events import logger
from .headers import header

_REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")


def attempt_of(request: Any) -> Attempt:
    """One for the request, however many views it passes through."""
    attempt = getattr(request, "_idempotency_attempt", None)
    # A test may give one unrouted request to a view twice. That is a retry.
    if attempt is None or not (attempt.rules or request.resolver_match):
        given = header(request, _settings.request_id_header())
        attempt = Attempt(given if given and _REQUEST_ID.fullmatch(given) else _ids.new_id())
        request._idempotency_attempt, request.idempotency = attempt, IdempotencyContext(attempt)
    return attempt


def notice_change_of_caller(*, request: Any = None, **kwargs: Any) -> None:
    attempt = getattr(request, "_idempotency_attempt", None)
    if isinstance(attempt, Attempt) and attempt.rules and attempt.claim:
        _warn_once_of_change_of_caller(attempt.claim.view_name)


@cache
def _warn_once_of_change_of_caller(view_name: str) -> None:
    logger.warning(
        "a protected handler logs a user in or out. That changes who is calling, so a retry may "
        "run again in another scope. Exempt the view, or give it a scope that stays: view=%s",
        view_name,
    )
