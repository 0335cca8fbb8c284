"""What a browser needs of a response, besides the response itself."""

import json
from typing import Any

from django.template import context_processors

from .._engine.attempt import Result

# Stored with a page's headers, and never sent.
_NONCE_HEADER = "Idempotency-Nonce"


def nonce(request: Any) -> Any:
    """That of Django 6's content security policy, or of django-csp's. False until it is read."""
    csp = getattr(context_processors, "csp", None)
    djangos = csp(request)["csp_nonce"] if csp else None
    return getattr(request, "csp_nonce", None) if djangos is None else djangos


def with_nonce(result: Result, request: Any) -> Result:
    if not (result.body and (used := nonce(request))):
        return result
    headers = json.loads(result.headers) | {_NONCE_HEADER: str(used)}
    return Result(result.status, json.dumps(headers), result.body)


def renew_nonce(replay: Any, request: Any) -> None:
    """The policy that goes out with a replay allows only this request's nonce."""
    stale, fresh = replay.get(_NONCE_HEADER), nonce(request)
    del replay[_NONCE_HEADER]
    if stale and fresh is not None:
        replay.content = replay.content.replace(stale.encode(), str(fresh).encode())
        for name, value in list(replay.items()):
            replay[name] = value.replace(stale, str(fresh))


def mark_answered(response: Any, request: Any, key: str) -> None:
    """Tells form.js that the form may have a new key. A 5xx leaves the outcome open."""
    if response.status_code < 500 and (cookie := f"idempotency_{key}") in request.COOKIES:
        response.delete_cookie(cookie)
