"""Records in words."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Any

from django.utils import dateformat
from django.utils.html import format_html
from django.utils.timezone import is_aware, localtime
from django.utils.translation import gettext_lazy as _
from django.utils.translation import pgettext_lazy

from .. import _settings
from ..models import Mode, Record, State

WAITING = ("indeterminate", "abandoned")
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


def subject(row: Any) -> dict[str, Any]:
    """A row as a confirmation page lists it."""
    return {
        "row": row,
        "badge": badge(row) if isinstance(row, Record) else row.get_action_display(),
        "caller": caller(row.actor),
        "notes": notes(row),
    }


def time(moment: datetime) -> str:
    return dateformat.format(localtime(moment) if is_aware(moment) else moment, "Y-m-d H:i:s T")
