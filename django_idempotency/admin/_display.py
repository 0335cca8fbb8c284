"""Records, calls, audit entries and stored responses, in words."""

import json
import re
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db.models import Case, Q, When
from django.utils import dateformat
from django.utils.html import format_html
from django.utils.http import parse_header_parameters
from django.utils.timezone import template_localtime  # type: ignore[attr-defined]
from django.utils.translation import gettext_lazy as _
from django.utils.translation import pgettext_lazy

from .._clock import UtcNow
from .._encryption import CannotDecrypt, Seal
from .._engine.rows import Result
from .._http.stored_responses import StoredResponse
from .._phases import UNRESOLVED, Mode, Phase, State, in_phase
from .._text import is_json, storable
from ..models import QueuedCall, Reconciliation, Record

WAITING = ("indeterminate", "abandoned")
# An interrupted operation of this age needs attention: its retries fail, or do not come.
OVERDUE = timedelta(minutes=5)
LABELS = {
    "indeterminate": _("Indeterminate"),
    "abandoned": _("Abandoned"),
    "interrupted": _("Interrupted"),
    "blocked": _("Blocked by a step"),
    "running": _("Running"),
    "completed": _("Completed"),
    "expired": _("Expired"),
}
# In some languages these agree with the noun.
RECEIPT_LABELS = {
    "hook_failed": _("Commit hook failed"),
    "completed": pgettext_lazy("receipt", "Completed"),
    "expired": pgettext_lazy("receipt", "Expired"),
}
CALL_LABELS = {
    "given_up": _("Given up"),
    "failing": _("Failing"),
    "due": _("Due"),
    "waiting": _("Waiting"),
}
MODES = {"receipt": _("receipt"), "reservation": _("reservation"), "resumable": _("resumable")}
_PRIVATE_CLASS = re.compile(r"django_idempotency\._[\w.]+")
_MAX_SHOWN = 8000
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s"{}\[\],:]+')


def annotated(rows: Any) -> Any:
    """The rows, with what `condition` needs to know besides their columns."""
    rows = rows.annotate(now=UtcNow())
    if not issubclass(rows.model, Record):
        return rows
    waiting = Record.objects.using(rows.db).indeterminate().values("operation_id")
    is_blocked = When(in_phase(Phase.INTERRUPTED) & Q(command_id__in=waiting), then=True)
    return rows.annotate(is_blocked=Case(is_blocked, default=False))


def condition(record: Any) -> str:
    """The stored state, as time and the record's steps have left it."""
    if isinstance(record, QueuedCall):
        return _calls_condition(record)
    if record.state == State.RUNNING and record.abandon_at and record.abandon_at <= record.now:
        if record.resume_until is None:
            return "abandoned"
        if record.resume_until <= record.now:
            return "indeterminate"
        return "blocked" if record.is_blocked else "interrupted"
    if record.state == State.COMPLETED and record.expires_at and record.expires_at <= record.now:
        return "expired"
    return record.state


def _calls_condition(call: Any) -> str:
    if call.due_at is None:
        return "given_up"
    if call.failing_since and (call.failure or call.attempts != 1):
        return "failing"
    return "due" if call.due_at <= call.now else "waiting"


def can_be_settled(record: Any) -> bool:
    """A retry would resume an interrupted operation, but its caller may never come back."""
    now = condition(record)
    return now in WAITING or (now == "interrupted" and not record.operation_id)


def step_in_the_way(operation: Any) -> Any:
    """The step that has to end, or be settled, before anyone decides about its operation."""
    unresolved = annotated(operation.steps).filter(state__in=UNRESOLVED)
    # A resumable step that may still be resumed goes wherever its operation goes.
    return unresolved.exclude(resume_until__gt=UtcNow()).first()


def badge(row: Any) -> str:
    if isinstance(row, Reconciliation):
        return row.get_action_display()
    is_receipt = isinstance(row, Record) and row.mode == Mode.RECEIPT and not row.operation_id
    labels = LABELS | RECEIPT_LABELS if is_receipt else RECEIPT_LABELS | LABELS | CALL_LABELS
    name = condition(row)
    return format_html('<span class="idempotency-badge is-{}">{}</span>', name, labels[name])


def describe(row: Any) -> dict[str, Any]:
    """A record, a call or an audit entry, as every page names it."""
    return {
        "row": row,
        "badge": badge(row),
        "key": key(row),
        "caller": caller(row),
        "failure": _PRIVATE_CLASS.sub(str(_("an error inside the idempotency layer")), row.failure),
        "endpoint": endpoint(row),
        "notes": [
            (name, fact if isinstance(fact, str) else json.dumps(fact, ensure_ascii=False))
            for name, fact in getattr(row, "notes", {}).items()
        ],
    }


def key(row: Any) -> str:
    return row.key or str(_("(erased with its caller)") if endpoint(row) else "")


def caller(row: Any) -> str:
    actor = getattr(row, "actor", "")
    return str(_("anonymous")) if actor == "anonymous" else actor


def endpoint(row: Any) -> str:
    if isinstance(row, QueuedCall):
        return row.name
    return f"{row.method} {row.path}" if row.method else row.view_name


def time(row: Any) -> str:
    return dateformat.format(template_localtime(row.created_at), "Y-m-d H:i:s T")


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
