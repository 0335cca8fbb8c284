"""Stored responses, results and arguments, opened and laid out for a page."""

import json
import re
from contextlib import suppress
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.utils.http import parse_header_parameters
from django.utils.translation import gettext_lazy as _

from .._encryption import CannotDecrypt, Seal
from .._engine.rows import Result
from .._http.stored_responses import StoredResponse
from .._text import is_json, storable
from ..models import QueuedCall

_MAX_SHOWN = 8000
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s"{}\[\],:]+')


def read(row: Any) -> tuple[Result | None, Any]:
    """What a record or an entry stores, or a call's arguments, and why it does not open."""
    try:
        if isinstance(row, QueuedCall):
            return _arguments(row), ""
        seal = Seal.of(row)
        seal.open_fingerprint(getattr(row, "fingerprint", ""))
        headers, body = seal.open_response(row.response_headers, row.response_body)
    except ImproperlyConfigured:
        return None, _("IDEMPOTENCY_ENCRYPTION_KEYS is unusable, so this cannot be read.")
    except CannotDecrypt as error:
        if error.is_listed:
            why = _("The encryption key %(id)s does not open this, so it was altered or copied.")
        else:
            why = _("Its encryption key, %(id)s, is not in IDEMPOTENCY_ENCRYPTION_KEYS.")
        return None, why % {"id": error.key_id}
    return None if body is None else Result(row.response_status, headers, bytes(body)), ""


def _arguments(call: QueuedCall) -> Result:
    stored = json.loads(Seal(call.digest, call.pk).open_arguments(call.arguments))
    _fingerprint, (args, kwargs) = stored
    return Result(None, "", json.dumps({"args": args, "kwargs": kwargs}).encode())


def shown(result: Result | None) -> dict[str, Any] | None:
    if result is None:
        return None
    headers = StoredResponse.of_result(result).headers if result.status else {}
    body = result.body or b""
    content_type = {name.lower(): value for name, value in headers.items()}.get("content-type", "")
    try:
        charset = parse_header_parameters(content_type)[1].get("charset", "utf-8")
        text = body[:_MAX_SHOWN].decode(charset, errors="replace")
    except (LookupError, ValueError):
        text = body[:_MAX_SHOWN].decode(errors="replace")
    # The result of a function or a step has no status, and is always JSON.
    if is_json(content_type) or not result.status:
        text = _indented(text)
    return {
        "status": result.status,
        "headers": storable(headers).items(),
        "body": storable(text[:_MAX_SHOWN]),
        "is_cut": max(len(body), len(text)) > _MAX_SHOWN,
        "size": len(body),
    }


def _indented(text: str) -> str:
    """Works on tokens, so that numbers stay as written and a cut document still formats."""
    pieces, depth = [], 0
    for token in _JSON_TOKEN.findall(text):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        new_line = "\n" + "  " * min(depth, 20)
        if token in ("}", "]"):
            pieces.append(new_line + token)
        elif token in ("{", "[", ","):
            pieces.append(token + new_line)
        else:
            pieces.append(": " if token == ":" else _unescaped(token))
    return "".join(pieces)


def _unescaped(token: str) -> str:
    """A string with letters for its escapes. What is invisible stays escaped."""
    if "\\u" in token:
        with suppress(ValueError):
            plain = json.dumps(json.loads(token), ensure_ascii=False)
            return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in plain)
    return token
