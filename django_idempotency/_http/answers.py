"""What we answer in a handler's place, and the headers that name each attempt."""

from typing import Any

from .. import _callers, _settings, signals
from .._engine.attempt import Attempt
from ..exceptions import Indeterminate, ResultGone
from . import pages, refusals, rendering, stored_responses
from .adapter import Adapter
from .keys import key_from_field
from .stored_responses import COMMAND_ID_HEADER, StoredResponse

_STATUS_OF_DUPLICATE = 409


def status_for_hooks(adapter: Adapter, attempt: Attempt) -> int:
    """That of the stand-in which the view's own hooks get."""
    if attempt.ending.refusal is None:
        return _STATUS_OF_DUPLICATE
    return adapter.required_policy.dialect.statuses[attempt.ending.refusal.code]


def in_place_of(stand_in: Any, adapter: Adapter, attempt: Attempt) -> Any:
    """The replay or the refusal. `stand_in` is None if the view's hooks never got one."""
    rendering.discard(stand_in)
    if attempt.ending.refusal is None:
        response = _replay(adapter, attempt)
    else:
        response = adapter.made_ready(refusal(adapter, attempt))
    # Cookies are never stored, so only the hooks can set them again.
    response.cookies.update(getattr(stand_in, "cookies", {}))
    return response


def _replay(adapter: Adapter, attempt: Attempt) -> Any:
    row = attempt.ending.row
    assert row and row.response_status
    if row.response_body is None:  # The policy lets the status suffice.
        headers = {COMMAND_ID_HEADER: str(row.command_id)} if row.mode == "receipt" else {}
        stored = StoredResponse(status=row.response_status, headers=headers, body=b"")
    else:
        stored = pages.with_fresh_nonce(StoredResponse.of_result(row.result), adapter.http_request)
    if stored.error:
        raise stored_responses.as_error(stored)
    if adapter.required_policy.key_from is key_from_field:
        stored = pages.telling_of_replay(stored, adapter.http_request)
    response = adapter.replay(stored, str(row.command_id))
    response[adapter.required_policy.dialect.replay_header] = "true"
    return response


def refusal(adapter: Adapter, attempt: Attempt) -> Any:
    refused = attempt.ending.refusal
    assert refused
    dialect = adapter.required_policy.dialect
    worded = refusals.word(
        refused, attempt.ending.row, dialect, attempt.request_id, adapter.http_request
    )
    response = adapter.refusal_response(worded, refused.__cause__)
    for name, value in refusals.headers(worded, dialect, refused.__cause__).items():
        response[name] = value
    return response


def announce_refusal(adapter: Adapter, attempt: Attempt) -> None:
    assert attempt.ending.refusal
    attempt.announce(
        signals.refused, status_for_hooks(adapter, attempt), attempt.ending.refusal.code
    )


def announce_missing_key(adapter: Adapter, attempt: Attempt, reason: str) -> None:
    # During a rollout this is most writes, so it must cost nothing if nobody listens.
    if signals.key_missing.has_listeners(signals.Event):
        actor = _callers.actor(*adapter.caller_so_far())
        unknown = dict.fromkeys(("key", "command_id", "database", "duration"))
        attempt.announce(signals.key_missing, reason=reason, actor=actor, **unknown)


def id_headers(adapter: Adapter, attempt: Attempt, *, was_turned_away: bool) -> dict[str, str]:
    dialect = adapter.required_policy.dialect
    headers = {dialect.request_id_header or _settings.request_id_header(): attempt.request_id}
    if dialect.original_request_header:
        original = _original_request_id(adapter, attempt, was_turned_away=was_turned_away)
        if original:
            headers[dialect.original_request_header] = original
    key = attempt.operation.key
    if dialect.echo_key and dialect.key_header and key:
        sent = adapter.request.headers.get(dialect.key_header, "")
        # A UUID is stored in lower case, but is echoed in the case that it came in.
        headers[dialect.key_header] = sent if sent.lower() == key else key
    return headers


def _original_request_id(adapter: Adapter, attempt: Attempt, *, was_turned_away: bool) -> str:
    """That of the attempt which ran, if one has."""
    if not was_turned_away:
        return attempt.request_id if adapter.may_be_protected() else ""
    if attempt.ending.row and isinstance(attempt.ending.refusal, Indeterminate | ResultGone | None):
        return attempt.ending.row.request_id
    return ""


def add_id_headers(
    response: Any, headers: dict[str, str], adapter: Adapter, attempt: Attempt
) -> None:
    for name, value in headers.items():
        response[name] = value
