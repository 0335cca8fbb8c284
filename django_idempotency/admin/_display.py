"""Records, audit entries and stored responses, in words."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db.models import Case, Q, When
from django.utils import dateformat
from django.utils.html import format_html
from django.utils.timezone import is_aware, localtime
from django.utils.translation import gettext_lazy as _
from django.utils.translation import pgettext_lazy

from .. import _settings
from .._encryption import CannotDecrypt, Seal
from .._text import is_json, storable
from ..models import INTERRUPTED, Mode, Record, State, UtcNow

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


WAITING = ("indeterminate", "abandoned")
_LABELS = {
    "running": _("Running"),
    "indeterminate": _("Indeterminate"),
    "abandoned": _("Abandoned"),
    "interrupted": _("Interrupted"),
    "blocked": _("Blocked by a step"),
    "completed": _("Completed"),
    "expired": _("Expired"),
    "hook_failed": _("Commit hook failed"),
}
# In some languages these agree with the noun.
_RECEIPT_LABELS = {
    "completed": pgettext_lazy("receipt", "Completed"),
    "expired": pgettext_lazy("receipt", "Expired"),
}


def labels(noun: str) -> dict[str, Any]:
    return _LABELS | (_RECEIPT_LABELS if noun == Mode.RECEIPT else {})


def caller(actor: str) -> str:
    return str(_("anonymous")) if actor == "anonymous" else actor


def for_display(rows: Any) -> Any:
    """The rows, with what `condition` needs to know besides their columns."""
    rows = rows.annotate(now=UtcNow())
    if not issubclass(rows.model, Record):
        return rows
    waiting = Record.objects.using(rows.db).indeterminate().values("operation_id")
    is_blocked = When(INTERRUPTED & Q(command_id__in=waiting), then=True)
    return rows.annotate(is_blocked=Case(is_blocked, default=False))


def condition(record: Any) -> str:
    """The stored state, as time and the record's steps have left it."""
    if record.state == State.RUNNING and record.abandon_at and record.abandon_at <= record.now:
        if record.resume_until is None:
            return "abandoned"
        if record.resume_until <= record.now:
            return "indeterminate"
        return "blocked" if record.is_blocked else "interrupted"
    if record.state == State.COMPLETED and record.expires_at and record.expires_at <= record.now:
        return "expired"
    return record.state


def can_be_settled(record: Any) -> bool:
    """An interrupted operation needs nobody, but its caller may never come back."""
    now = condition(record)
    return now in WAITING or (now == "interrupted" and not record.operation_id)


def badge(record: Any) -> str:
    name, noun = condition(record), "step" if record.operation_id else record.mode
    return format_html('<span class="idempotency-badge is-{}">{}</span>', name, labels(noun)[name])


def kind(row: Any) -> Any:
    """What to call a record that is not what its list is named after."""
    if getattr(row, "operation_id", None):
        return _("Step")
    return _("Resumable operation") if getattr(row, "resume_within", None) else None


def endpoint(row: Any) -> str:
    """A function or a step has only its name."""
    return f"{row.method} {row.path}" if row.method else row.view_name


def database(alias: str) -> str:
    """Named only where there is more than one."""
    return alias if len(_settings.databases()) > 1 else ""


def notes(operation: Any) -> list[tuple[str, str]]:
    return [
        (name, fact if isinstance(fact, str) else json.dumps(fact, ensure_ascii=False))
        for name, fact in operation.notes.items()
    ]


def subject(row: Any) -> dict[str, Any]:
    """A row as a confirmation page lists it."""
    return {
        "row": row,
        "badge": badge(row) if isinstance(row, Record) else row.get_action_display(),
        "caller": caller(row.actor),
        "endpoint": endpoint(row),
        "notes": notes(row),
    }


def time(moment: datetime) -> str:
    return dateformat.format(localtime(moment) if is_aware(moment) else moment, "Y-m-d H:i:s T")


def stored(response: Response) -> dict[str, Any]:
    """The result of a function or a step has no status, and is always JSON."""
    if response.status:
        return shown(response)
    as_json = response._replace(headers={"Content-Type": "application/json"})
    return shown(as_json) | {"headers": ()}
