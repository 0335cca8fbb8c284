"""Log lines hold ids and type names only.

A key can unlock a response, and a database error's text can quote a body, so neither is logged.
"""

import logging
from functools import cache, partial
from typing import Any

from django.contrib.auth.signals import user_logged_in, user_logged_out

from .. import signals
from .._db.rows import Claim
from .._text import dotted_name
from .context import Attempt

logger = logging.getLogger("django_idempotency")

_LEVELS = {
    "completed": logging.DEBUG,
    "replayed": logging.INFO,
    "refused": logging.INFO,
    "reconciled": logging.INFO,
    "became_indeterminate": logging.ERROR,
}


def connect() -> None:
    for name, level in _LEVELS.items():
        receiver = partial(_log_event, name, level)
        getattr(signals, name).connect(receiver, weak=False, dispatch_uid=__name__)
    for signal in (user_logged_in, user_logged_out):
        signal.connect(_notice_change_of_caller)


def _notice_change_of_caller(*, request: Any = None, **kwargs: Any) -> None:
    attempt = getattr(request, "_idempotency_attempt", None)
    if isinstance(attempt, Attempt) and attempt.holding and attempt.claim:
        _warn_once_of_change_of_caller(attempt.claim.view_name)


@cache
def _warn_once_of_change_of_caller(view_name: str) -> None:
    logger.warning(
        "a protected handler logs a user in or out. That changes who is calling, so a retry may "
        "run again in another scope. Exempt the view, or give it a scope that stays: view=%s",
        view_name,
    )


def _log_event(name: str, level: int, /, *, event: signals.Event, **kwargs: Any) -> None:
    logger.log(
        level,
        "%s: view=%s request_id=%s command_id=%s status=%s reason=%r",
        name,
        event.view_name,
        event.request_id,
        event.command_id,
        event.status,
        event.reason,
    )


def log_store_failure(claim: Claim, error: Exception) -> None:
    _log_error(f"could not store the outcome ({dotted_name(error)})", claim)


def log_hook_failure(claim: Claim, failure: str) -> None:
    _log_error(f"an on_commit hook raised {failure}, and any later ones were skipped", claim)


def log_late_result(claim: Claim) -> None:
    _log_error("a handler ended after its key was reconciled; see the audit trail", claim)


def _log_error(what: str, claim: Claim) -> None:
    message = "%s: view=%s request_id=%s command_id=%s"
    logger.error(message, what, claim.view_name, claim.request_id, claim.command_id)
