"""Records in words."""

from __future__ import annotations

import json
import re
from typing import Any

from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _
from django.utils.translation import pgettext_lazy

from .. import _settings
from .._text import is_json, storable
from ..models import Mode, State

_MAX_SHOWN = 8000
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s"{}\[\],:]+')
_LABELS = {
    "running": _("Running"),
    "indeterminate": _("Indeterminate"),
    "abandoned": _("Abandoned"),
    "completed": _("Completed"),
    "expired": _("Expired"),
    "hook_failed": _("Commit hook failed"),
}
# In some languages these agree with the noun.
_RECEIPT_LABELS = {
    "completed": pgettext_lazy("receipt", "Completed"),
    "expired": pgettext_lazy("receipt", "Expired"),
}


def labels(mode: str) -> dict[str, Any]:
    return _LABELS | (_RECEIPT_LABELS if mode == Mode.RECEIPT else {})


def caller(actor: str) -> str:
    return str(_("anonymous")) if actor == "anonymous" else actor


def condition(record: Any) -> str:
    """The stored state as time has left it. The record carries the database's clock as `now`."""
    if record.state == State.RUNNING and record.abandon_at and record.abandon_at <= record.now:
        return "abandoned"
    if record.state == State.COMPLETED and record.expires_at and record.expires_at <= record.now:
        return "expired"
    return record.state


def badge(record: Any) -> str:
    name = condition(record)
    return format_html(
        '<span class="idempotency-badge is-{}">{}</span>', name, labels(record.mode)[name]
    )


def database(alias: str) -> str:
    """Named only where there is more than one."""
    return alias if len(_settings.databases()) > 1 else ""


def notes(operation: Any) -> list[tuple[str, str]]:
    return [
        (name, fact if isinstance(fact, str) else json.dumps(fact, ensure_ascii=False))
        for name, fact in operation.notes.items()
    ]


def response(operation: Any) -> dict[str, Any]:
    headers = json.loads(operation.response_headers or "{}")
    content = bytes(operation.response_body)
    text = content[:_MAX_SHOWN].decode(errors="replace")
    if any(name.lower() == "content-type" and is_json(value) for name, value in headers.items()):
        text = _indented(text)
    return {
        "headers": storable(headers).items(),
        "body": storable(text[:_MAX_SHOWN]),
        "is_cut": max(len(content), len(text)) > _MAX_SHOWN,
        "size": len(content),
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
            pieces.append(": " if token == ":" else token)
    return "".join(pieces)
