"""The console's one way to read a stored body and its headers, and how it shows them."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.utils.translation import gettext as _

from .._encryption import CannotDecrypt, Seal
from .._text import is_json, storable

_MAX_SHOWN = 8000
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s"{}\[\],:]+')


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def read(row: Any) -> Response | None:
    """The response of a record or an audit entry, or None if it has no body to read."""
    try:
        headers, body = Seal.of(row).open_response(row.response_headers, row.response_body)
    except (CannotDecrypt, ImproperlyConfigured):
        return None
    if body is None:
        return None
    return Response(row.response_status, json.loads(headers or "{}"), bytes(body))


def why_unreadable(row: Any) -> str:
    """Empty if the row opens."""
    try:
        seal = Seal.of(row)
        seal.open_fingerprint(getattr(row, "fingerprint", ""))
        seal.open_response(row.response_headers, row.response_body)
    except ImproperlyConfigured:
        return _("IDEMPOTENCY_ENCRYPTION_KEYS is unusable, so this cannot be read.")
    except CannotDecrypt as error:
        if error.is_listed:
            why = _("The encryption key %(id)s does not open this, so it was altered or copied.")
        else:
            why = _("Its encryption key, %(id)s, is not in IDEMPOTENCY_ENCRYPTION_KEYS.")
        return why % {"id": error.key_id}
    return ""


def shown(response: Response) -> dict[str, Any]:
    headers = response.headers
    text = response.body[:_MAX_SHOWN].decode(errors="replace")
    if any(name.lower() == "content-type" and is_json(value) for name, value in headers.items()):
        text = _indented(text)
    return {
        "headers": storable(headers).items(),
        "body": storable(text[:_MAX_SHOWN]),
        "is_cut": max(len(response.body), len(text)) > _MAX_SHOWN,
        "size": len(response.body),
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
    """A string with letters for its escapes, unless one stands for something invisible."""
    if "\\u" in token:
        with suppress(ValueError):
            if (plain := json.dumps(json.loads(token), ensure_ascii=False)).isprintable():
                return plain
    return token
