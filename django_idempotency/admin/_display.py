"""Records, calls and audit entries, in words. Records and calls must come from `with_phase()`."""

from __future__ import annotations

import json
from datetime import timedelta
from typing import TYPE_CHECKING

from django.utils import dateformat
from django.utils.html import format_html
from django.utils.timezone import template_localtime  # type: ignore[attr-defined]
from django.utils.translation import gettext, pgettext_lazy
from django.utils.translation import gettext_lazy as _

from .._engine import lookups
from .._phases import CallPhase, Mode, Phase, Wait
from ..models import QueuedCall, Reconciliation, Record
from . import _failures
from ._rows import Row

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

    Text = StrOrPromise
else:
    Text = str

# What a template is given.
Context = dict[str, object]

# An interrupted operation of this age needs attention: its retries fail, or do not come.
OVERDUE = timedelta(minutes=5)
LABELS: dict[str, Text] = {
    Phase.INDETERMINATE: _("Indeterminate"),
    Phase.ABANDONED: _("Abandoned"),
    Phase.INTERRUPTED: _("Interrupted"),
    Phase.BLOCKED: _("Blocked by a step"),
    Phase.RUNNING: _("Running"),
    Phase.COMPLETED: _("Completed"),
    Phase.DISCARDED: _("Discarded"),
    Phase.EXPIRED: _("Expired"),
}
# Receipts have their own labels, because in some languages an adjective agrees with its noun.
RECEIPT_LABELS: dict[str, Text] = {
    Phase.HOOK_FAILED: _("Commit hook failed"),
    Phase.COMPLETED: pgettext_lazy("receipt", "Completed"),
    Phase.EXPIRED: pgettext_lazy("receipt", "Expired"),
}
CALL_LABELS: dict[str, Text] = {
    CallPhase.GIVEN_UP: _("Given up"),
    CallPhase.FAILING: _("Failing"),
    CallPhase.RUNNING: _("Running"),
    CallPhase.DUE: _("Due"),
    CallPhase.WAITING: _("Waiting"),
}
MODES: dict[str, Text] = {
    Mode.RECEIPT: _("receipt"),
    Mode.RESERVATION: _("reservation"),
    Mode.RESUMABLE: _("resumable"),
}
WAITS: dict[str, Text] = {
    "": _("Delayed"),
    Wait.DUPLICATE: _("Waits for a duplicate"),
    Wait.PERSON: _("Waits for a person"),
    Wait.RETRY_AFTER: _("Told to wait"),
    Wait.TURN: _("Held"),
}


def describe(row: Row) -> Context:
    """A record, a call or an audit entry, as every page names it."""
    return {
        "row": row,
        "badge": badge(row),
        "key": key(row),
        "caller": caller(row),
        "failure": failure(row),
        "endpoint": endpoint(row),
        "notes": _notes(row),
    }


def note(entry: Reconciliation) -> str:
    return _failures.translated(entry.note) if entry.operator == lookups.OPERATOR else entry.note


def badge(row: Row) -> str:
    if isinstance(row, Reconciliation):
        return row.get_action_display()
    return badge_of(state_of(row), label(row))


def badge_of(state: str, text: Text) -> str:
    return format_html('<span class="idempotency-badge is-{}">{}</span>', state, text)


def state_of(row: Record | QueuedCall) -> str:
    """What gives it its colour."""
    if not (isinstance(row, QueuedCall) and _is_waiting(row)):
        return row.phase
    return Phase.BLOCKED if row.waiting_for == Wait.PERSON else CallPhase.WAITING


def _is_waiting(call: QueuedCall) -> bool:
    """One that waits for a person or its turn comes due only so that a worker looks again."""
    if call.phase == CallPhase.DUE:
        return call.waiting_for in (Wait.PERSON, Wait.TURN)
    return call.phase == CallPhase.WAITING


def label(row: Record | QueuedCall) -> Text:
    if isinstance(row, QueuedCall):
        return WAITS[row.waiting_for] if _is_waiting(row) else CALL_LABELS[row.phase]
    if row.phase == Phase.DISCARDED and row.is_step:
        return _("Left unfinished")
    is_called_a_receipt = row.mode == Mode.RECEIPT and not row.operation_id
    if is_called_a_receipt:
        return RECEIPT_LABELS.get(row.phase) or LABELS[row.phase]
    return LABELS.get(row.phase) or RECEIPT_LABELS[row.phase]


def key(row: Row) -> str:
    # The audit entry of a user's erasure has no endpoint, and never had a key.
    if not isinstance(row, QueuedCall) and row.is_erased and endpoint(row):
        return gettext("(erased with its caller)")
    return row.key


def caller(row: Row) -> str:
    if isinstance(row, QueuedCall):
        return ""
    if row.actor == "anonymous":
        return gettext("anonymous")
    return row.actor


def failure(row: Row) -> str:
    return _failures.in_words(row.failure).removeprefix("django_idempotency.exceptions.")


def name(row: Row) -> str:
    """For a sentence. A function's key alone, such as 10, would read as a count."""
    if isinstance(row, QueuedCall) or not row.method:
        return f"{endpoint(row)} ({key(row)})"
    return key(row)


def endpoint(row: Row) -> str:
    if isinstance(row, QueuedCall):
        return row.name
    if row.method:
        return f"{row.method} {row.path}"
    return row.view_name


def time(row: Row) -> str:
    return dateformat.format(template_localtime(row.created_at), "Y-m-d H:i:s T")


def _notes(row: Row) -> list[tuple[str, str]]:
    if isinstance(row, QueuedCall):
        return []
    return [(name, _as_text(fact)) for name, fact in row.notes.items()]


def _as_text(fact: object) -> str:
    if isinstance(fact, str):
        return fact
    return json.dumps(fact, ensure_ascii=False)
