"""The page of a record, with its steps and the functions that it called."""

from contextlib import suppress
from typing import Any
from uuid import UUID

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from .. import _ids, _settings
from .._phases import (
    IN_DOUBT,
    in_phase,
)
from ..models import QueuedCall, Reconciliation, Record
from . import _decisions, _display, _filters, _lists, _stored
from ._keys import KeyAdmin
from ._reasons import Action

_NO_EFFECT = "mark_no_effect()"
_MAX_SHOWN = 100


class RecordAdmin(KeyAdmin):
    # Not the primary key: a freed key that is claimed again is another operation.
    id_field = "command_id"
    detail_template = "record"
    list_display = ("key_and_endpoint", "state_badge", "age", "caller")
    filter_parameters = ("state",)

    def is_named(self, text: str) -> Q:
        with suppress(ValueError):
            return super().is_named(text) | Q(parent_id=UUID(text))
        return super().is_named(text)

    @admin.display(description=_("caller"))
    def caller(self, record: Any) -> str:
        return Truncator(_display.caller(record)).chars(60)

    def detail_context(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        trail, calls = _trail_of(row), _lists.visible(QueuedCall, row._state.db)
        own_call = calls.filter(key=row.key, digest=row.digest).defer("arguments").first()
        context = {
            "is_overdue": row.now - row.created_at > _display.OVERDUE,
            "history": self.history(request, trail),
            "unnoted": [
                (entry, self.link_to(request, entry))
                for entry in trail.filter(needs_attention=True).defer("response_body")
            ],
            "steps": self.steps(request, row),
            "caused": self.caused_by(request, row.command_id),
            "owner": (owner := row.operation or row.parent),
            "owner_url": self.link_to(request, owner),
            "call_url": self.link_to(request, own_call),
        }
        if row.operation_id or row.resume_within:
            context["title"] = _("Step") if row.operation_id else _("Resumable operation")
        return context

    def steps(self, request: HttpRequest, operation: Any) -> dict[str, Any]:
        """In the order in which they began. One that was released has left only its name."""
        if not (names := operation.step_names):
            return {}
        records = operation.steps.with_phase()
        # Whoever finishes an operation by hand needs what its steps gave.
        with_results = not _decisions.has_finished(operation) and self.may(request, "view_response")
        records = records if with_results else records.defer("response_body")
        telling = records.filter(Q(step_name__in=names) | in_phase(*_decisions.UNFINISHED_PHASES))
        found = {each.step_name: each for each in (*records[:_MAX_SHOWN], *telling)}
        # The names are those of the first steps and of the latest.
        names = [name for name in dict.fromkeys([*names[:-1], *found]) if name != names[-1]]
        names.append(operation.step_names[-1])
        late = _trail_of(operation).filter(action=Action.LATE_RESULT).exclude(failure=_NO_EFFECT)
        late = {str(digest) for digest in late.values_list("digest", flat=True)}
        steps = []
        for name, digest in zip(names, _ids.step_digests(operation.command_id, names), strict=True):
            steps.append({"name": name, "is_late": digest in late})
            if record := found.get(name):
                steps[-1].update(
                    _display.describe(record),
                    url=self.link_to(request, record),
                    mode=_display.MODES[record.mode],
                    stored=with_results and _stored.shown(_stored.read(record)[0]),
                    needs_a_person=record.phase in IN_DOUBT,
                )
        return {"shown": steps, "left_out": records.count() - len(found)}

    def caused_by(self, request: HttpRequest, command_id: object) -> dict[str, Any]:
        """The calls that an operation queued, and the records of the functions that it ran."""
        found = []
        for alias in _settings.databases():
            calls = _lists.visible(QueuedCall, alias).defer("arguments")
            for rows in (calls, _lists.visible(Record, alias).defer("response_body")):
                found += rows.with_phase().filter(parent_id=command_id)[: _MAX_SHOWN + 1]
        return {
            "is_cut": len(found) > _MAX_SHOWN,
            "shown": [
                _display.describe(row) | {"url": self.link_to(request, row)}
                for row in sorted(found[:_MAX_SHOWN], key=lambda row: row.created_at)
            ],
        }


class CommandReceiptAdmin(RecordAdmin):
    list_filter = (_filters.DatabaseFilter, _filters.ReceiptStateFilter, _filters.DAYS)


def _trail_of(record: Any) -> Any:
    """The audit entries of its key and of its steps."""
    digests = [record.digest, *_ids.step_digests(record.command_id, record.step_names or ())]
    digests += record.steps.values_list("digest", flat=True) if record.step_names else ()
    return _lists.visible(Reconciliation, record._state.db).filter(digest__in=digests)
