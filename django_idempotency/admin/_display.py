"""Records, calls, audit entries and stored responses, in words."""

import json
import re
from datetime import timedelta
from typing import Any

from django.utils import dateformat
from django.utils.html import format_html
from django.utils.timezone import template_localtime  # type: ignore[attr-defined]
from django.utils.translation import gettext_lazy as _
from django.utils.translation import pgettext_lazy

from .._phases import Mode
from ..models import QueuedCall, Reconciliation, Record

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


def badge(row: Any) -> str:
    if isinstance(row, Reconciliation):
        return row.get_action_display()
    is_receipt = isinstance(row, Record) and row.mode == Mode.RECEIPT and not row.operation_id
    labels = LABELS | RECEIPT_LABELS if is_receipt else RECEIPT_LABELS | LABELS | CALL_LABELS
    name = row.phase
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
