"""Stored responses, results and arguments, opened and laid out for a page."""

import json
import re
from typing import NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.utils.http import parse_header_parameters
from django.utils.translation import gettext as _

from .._encryption import CannotDecrypt, Seal
from .._engine.rows import Result
from .._http.stored_responses import StoredResponse
from .._text import is_json, storable
from ..models import QueuedCall, Reconciliation, Record
from ._display import Context
from ._rows import Row

_MAX_SHOWN = 8000
_MAX_INDENT = 20
_JSON_TOKEN = re.compile(
    r"""
    "(?:[^"\\]|\\.)*+"?     # A string, which may be cut off.
    | \{\s*\} | \[\s*\]     # An empty object or array, which stays on one line.
    | [{}\[\],:]            # Punctuation.
    | [^\s"{}\[\],:]+       # A number, true, false or null.
    """,
    re.VERBOSE,
)


class Contents(NamedTuple):
    """`result` is None if nothing is stored, or if it cannot be decrypted."""

    result: Result | None
    why_unreadable: str = ""


def read(row: Row) -> Contents:
    """What a record or an audit entry stores, or a call's arguments."""
    try:
        if isinstance(row, QueuedCall):
            return Contents(_arguments(row))
        return Contents(_response(row))
    except ImproperlyConfigured:
        return Contents(None, _("IDEMPOTENCY_ENCRYPTION_KEYS is unusable, so this cannot be read."))
    except CannotDecrypt as error:
        if error.is_listed:
            why = _("The encryption key %(id)s does not open this, so it was altered or copied.")
        else:
            why = _("Its encryption key, %(id)s, is not in IDEMPOTENCY_ENCRYPTION_KEYS.")
        return Contents(None, why % {"id": error.key_id})


def _response(row: Record | Reconciliation) -> Result | None:
    seal = Seal.of(row)
    if isinstance(row, Record):
        # This raises for a lost encryption key even if the record has no body.
        seal.open_fingerprint(row.fingerprint)
    headers, body = seal.open_response(row.response_headers, _body_of(row))
    if body is None:
        return None
    return Result(row.response_status, headers, body)


def _body_of(row: Record | Reconciliation) -> bytes | None:
    """Some database drivers give a memoryview."""
    return None if row.response_body is None else bytes(row.response_body)


def _arguments(call: QueuedCall) -> Result:
    stored = json.loads(Seal(call.digest, call.pk).open_arguments(call.arguments))
    _fingerprint, (args, kwargs) = stored
    return Result(None, "", json.dumps({"args": args, "kwargs": kwargs}).encode())


def failure_details(call: QueuedCall) -> Context | None:
    """Its last exception's message and traceback. Why they are unreadable is said by `read`."""
    if not call.failure_details:
        return None
    try:
        return json.loads(Seal(call.digest, call.pk).open_failure_details(call.failure_details))
    except (CannotDecrypt, ImproperlyConfigured):
        return None


def shown(result: Result | None) -> Context | None:
    """What `response.html` needs to show this result."""
    if result is None:
        return None
    body = result.body or b""
    if result.status:
        headers = StoredResponse.of_result(result).headers
        by_lowercase_name = {name.lower(): value for name, value in headers.items()}
        content_type = by_lowercase_name.get("content-type", "")
    else:
        # The result of a function or a step has no status, and is always JSON.
        headers = {}
        content_type = "application/json"
    text = _decoded(body[:_MAX_SHOWN], content_type)
    if is_json(content_type):
        text = _indented(text)
    return {
        "status": result.status,
        "headers": storable(headers).items(),
        "body": storable(text[:_MAX_SHOWN]),
        "is_cut": max(len(body), len(text)) > _MAX_SHOWN,
        "size": len(body),
    }


def on_one_line(result: Result | None) -> str:
    """The result of a function or a step. Empty if there is none."""
    if result is None or result.body is None:
        return ""
    tokens = _JSON_TOKEN.findall(result.body.decode(errors="replace"))
    return storable("".join(f"{each} " if each in ",:" else _unescaped(each) for each in tokens))


def _decoded(body: bytes, content_type: str) -> str:
    try:
        _media_type, parameters = parse_header_parameters(content_type)
        return body.decode(parameters.get("charset", "utf-8"), errors="replace")
    except (LookupError, ValueError):
        return body.decode(errors="replace")


def _indented(text: str) -> str:
    """Works on tokens, so that numbers stay as written and a cut document still formats."""
    pieces = []
    depth = 0
    for token in _JSON_TOKEN.findall(text):
        if token in ("{", "["):
            depth += 1
            pieces.append(token + _new_line(depth))
        elif token in ("}", "]"):
            depth -= 1
            pieces.append(_new_line(depth) + token)
        elif token == ",":
            pieces.append(token + _new_line(depth))
        elif token == ":":
            pieces.append(": ")
        else:
            pieces.append(_unescaped(token))
    return "".join(pieces)


def _new_line(depth: int) -> str:
    return "\n" + "  " * min(depth, _MAX_INDENT)


def _unescaped(token: str) -> str:
    """A JSON string with letters in place of its escapes. What is invisible stays escaped."""
    if "\\u" not in token:
        return token
    try:
        plain = json.dumps(json.loads(token), ensure_ascii=False)
    except ValueError:
        return token
    return "".join(_escaped_if_invisible(character) for character in plain)


def _escaped_if_invisible(character: str) -> str:
    if character.isprintable():
        return character
    return json.dumps(character).strip('"')
