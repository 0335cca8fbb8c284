"""The page of a record, with its steps and the functions that it called."""

from functools import partial
from typing import TypeVar
from uuid import UUID

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from .. import _ids
from .._engine.rules import FOR_EVER
from .._phases import IN_DOUBT, UNFINISHED_PHASES, Phase, State, in_phase
from ..models import CommandReceipt, QueuedCall, Reconciliation, Record
from . import _display, _filters, _stored, _tree
from ._base import as_uuid
from ._decisions import may_be_running
from ._display import Context
from ._keys import KeyAdmin
from ._reasons import Action
from ._rows import alias_of, read_time, visible
from ._tree_view import TreeView

_Record = TypeVar("_Record", bound=Record)
# The failure in the audit entry of a late attempt that said it had no effect.
_NO_EFFECT = "mark_no_effect()"
_MAX_SHOWN = 100


class RecordAdmin(KeyAdmin[_Record]):
    # The primary key will not do: a freed key that is claimed again is another operation.
    id_field = "command_id"
    detail_template = "record"
    list_display = ("key_and_endpoint", "state_badge", "age", "caller")
    filter_parameters = ("state",)

    def is_named(self, text: str) -> Q:
        named = super().is_named(text)
        parent_id = as_uuid(text)
        if parent_id:
            named |= Q(parent_id=parent_id)
        return named

    @admin.display(description=_("caller"))
    def caller(self, record: Record) -> str:
        return Truncator(_display.caller(record)).chars(60)

    def detail_context(self, request: HttpRequest, row: _Record) -> Context:
        entries = _audit_entries_of(row)
        unnoted = entries.filter(needs_attention=True).defer("response_body")
        calls = visible(QueuedCall.objects.using(alias_of(row)))
        of_key = calls.filter(key=row.key, digest=row.digest)
        own_call = of_key.defer("arguments").with_phase().order_by("-attempts").first()
        erasure = entries.filter(action=Action.ERASED, command_id=row.command_id)
        context: Context = {
            **self._way_back(request, row),
            "is_overdue": not own_call and read_time(row) - row.created_at > _display.OVERDUE,
            "was_not_resumed_in_time": _was_not_resumed_in_time(row),
            "may_be_running": may_be_running(row),
            "has_deadline": _has_deadline(row),
            "was_erased": row.response_body is None and (row.is_erased or erasure.exists()),
            "history": self.history(request, entries),
            "unnoted": [(entry, self.link_to(request, entry)) for entry in unnoted],
            "steps": self.steps(request, row),
            "caused": self.caused_by(request, row),
        }
        if own_call:
            context["call"] = _display.describe(own_call)
            context["call_url"] = self.link_to(request, own_call)
        if row.operation_id:
            context["title"] = _("Step")
        elif row.resume_within:
            context["title"] = _("Resumable operation")
        return context

    def steps(self, request: HttpRequest, operation: Record) -> Context:
        """What `steps.html` shows: the operation's steps, in the order in which they began."""
        if not operation.step_names:
            return {}
        with_results = self.may(request, "view_response")
        records = operation.steps.with_phase()
        if not with_results:
            records = records.defer("response_body")
        # However many steps there are, the latest and the unfinished are shown.
        essential = Q(step_name__in=operation.step_names) | in_phase(*UNFINISHED_PHASES)
        found = [*records[:_MAX_SHOWN], *records.filter(essential)]
        by_name = {str(record.step_name): record for record in found}

        names = _in_order(operation.step_names, list(by_name))
        digests = _ids.step_digests(operation.command_id, names)
        late_digests = _digests_with_late_results(operation)
        shown = []
        for name, digest in zip(names, digests, strict=True):
            step: Context = {"name": name, "is_late": digest in late_digests}
            # A step that was released has left only its name.
            if name in by_name:
                step.update(self._describe_step(request, by_name[name], with_result=with_results))
            shown.append(step)
        return {"shown": shown, "left_out": records.count() - len(by_name)}

    def _describe_step(self, request: HttpRequest, step: Record, *, with_result: bool) -> Context:
        context = {
            **_display.describe(step),
            "url": self.link_to(request, step),
            "mode": _display.MODES[step.mode],
            "needs_a_person": step.phase in IN_DOUBT and step.settles_within is None,
            "will_be_asked_about": step.phase in IN_DOUBT and step.settles_within is not None,
        }
        if with_result and context["url"]:
            context["stored"] = _stored.shown(_stored.read(step).result)
        return context

    def caused_by(self, request: HttpRequest, operation: Record) -> TreeView:
        return TreeView(
            _tree.Tree(operation),
            partial(self.link_to, request),
            with_results=self.may(request, "view_response"),
            with_trail=self.may(request, "view_reconciliation"),
        )

    def _way_back(self, request: HttpRequest, row: Record) -> Context:
        """The operations that led to this one."""
        owners: list[Record] = []
        if row.is_step:
            owners += filter(None, [row.operation])
        elif not row.method:
            owners = _tree.causes_of(row)
        origins = {origin.pk: origin for origin in map(_tree.origin_of, owners)}
        for owner in owners:
            origins.pop(owner.pk, None)
        return {
            "owners": [(owner, self.link_to(request, owner)) for owner in owners],
            "origins": [(origin, self.link_to(request, origin)) for origin in origins.values()],
        }


class CommandReceiptAdmin(RecordAdmin[CommandReceipt]):
    """The list of receipts, and the page of each.

    Viewing them needs the permission `view_commandreceipt`. With `view_response` as well, an
    operator sees stored responses, and with `erase_response` can erase them. It is on Django's
    default admin site. For another site::

        site.register(CommandReceipt, CommandReceiptAdmin)

    Args:
        model: `CommandReceipt`.
        admin_site: The site that it is registered on.
    """

    list_filter = (_filters.DatabaseFilter, _filters.ReceiptStateFilter, _filters.DAYS)


def _was_not_resumed_in_time(record: Record) -> bool:
    """Whether time alone made it indeterminate. An attempt that fails stores that state."""
    return record.phase == Phase.INDETERMINATE and record.state != State.INDETERMINATE


def _has_deadline(record: Record) -> bool:
    """One with nothing in doubt may be resumed at any time."""
    deadline = record.resume_until
    return deadline is not None and deadline - read_time(record) < FOR_EVER / 2


def _in_order(step_names: list[str], found_names: list[str]) -> list[str]:
    """A long `step_names` lacks its middle. The steps from there go just before the latest."""
    *earlier, latest = step_names
    names = dict.fromkeys([*earlier, *found_names])
    names.pop(latest, None)
    return [*names, latest]


def _audit_entries_of(record: Record) -> QuerySet[Reconciliation]:
    """The audit entries of its key and of its steps."""
    digests: list[UUID | str] = [record.digest]
    if record.step_names:
        digests.extend(_ids.step_digests(record.command_id, record.step_names))
        digests.extend(record.steps.values_list("digest", flat=True))
    return visible(Reconciliation.objects.using(alias_of(record))).filter(digest__in=digests)


def _digests_with_late_results(operation: Record) -> set[str]:
    late_results = _audit_entries_of(operation).filter(action=Action.LATE_RESULT)
    digests = late_results.exclude(failure=_NO_EFFECT).values_list("digest", flat=True)
    return {str(digest) for digest in digests}
