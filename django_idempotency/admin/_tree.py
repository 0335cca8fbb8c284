"""All that an operation has caused. Each level takes the same few queries, however wide it is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeVar
from uuid import UUID

from django.db.models import Q, QuerySet

from .. import _settings
from .._clock import UtcNow
from .._engine.tenants import seen_from_here
from .._phases import UNFINISHED_PHASES, Phase
from ..models import PastCall, QueuedCall, Reconciliation, Record
from ._reasons import Action
from ._rows import alias_of, visible

_Row = TypeVar("_Row", Record, QueuedCall, PastCall, Reconciliation)
MOST_LEVELS = 20
_MOST_ROWS = 3000
# A tree needs no more of a record than these.
_COLUMNS = (
    *("command_id", "parent_id", "operation_id", "kind", "mode", "key", "view_name", "step_name"),
    *("method", "path", "failure", "created_at", "completed_at"),
)


@dataclass(eq=False)
class Node:
    """One key, or one step. A call and the record that it has made are one node."""

    name: str
    time: datetime
    record: Record | None = None
    call: QueuedCall | None = None
    was_discarded: bool = False
    # The audit entry of its discarding, unless that has been purged.
    discard: Reconciliation | None = None
    # Its steps, and the functions that it called or queued.
    children: list[Node] = field(default_factory=list)

    @property
    def shown_row(self) -> Record | QueuedCall | None:
        """The one that says what is next. That is its call, unless the record needs a person."""
        if self.call is None:
            return self.record
        if self.record and self.record.phase in (Phase.INDETERMINATE, Phase.ABANDONED):
            return self.record
        return self.call

    @property
    def is_unfinished(self) -> bool:
        """Work that was discarded counts, or a charged order would look finished."""
        if self.call or self.was_discarded:
            return True
        unfinished = (*UNFINISHED_PHASES, Phase.BLOCKED, Phase.DISCARDED, Phase.HOOK_FAILED)
        return self.record is not None and self.record.phase in unfinished

    def with_descendants(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.with_descendants()


class Tree:
    def __init__(self, root: Record) -> None:
        self.root = Node(root.view_name, root.created_at, root)
        # Rows or levels were left out.
        self.is_cut = False
        self._by_key = {(alias_of(root), root.digest): self.root}
        level = [self.root]
        for _ in range(MOST_LEVELS):
            level = self._grow(level)
            if not level:
                return
        self.is_cut = True

    def _grow(self, level: list[Node]) -> list[Node]:
        parents = {node.record.command_id: node for node in level if node.record}
        following = []
        for alias in _settings.databases():
            nodes = self._add_functions(alias, parents)
            self._add_steps(alias, nodes)
            following += nodes
        for node in level:
            node.children.sort(key=lambda child: child.time)
        return [node for node in following if node.record]

    def _add_functions(self, alias: str, parents: dict[UUID, Node]) -> list[Node]:
        of_parents = Q(parent_id__in=list(parents))
        records = self._read(_records(alias).filter(of_parents))
        calls = self._read(_calls(alias).filter(of_parents))
        past = self._read(past_calls(alias).filter(of_parents))
        new: dict[UUID, Node] = {}
        found: list[Record | QueuedCall | PastCall] = [*records, *calls, *past]
        for row in sorted(found, key=lambda row: row.created_at):
            if (alias, row.digest) not in self._by_key and row.parent_id:
                name = row.view_name if isinstance(row, Record) else row.name
                node = Node(name, row.created_at)
                new[row.digest] = self._by_key[alias, row.digest] = node
                parents[row.parent_id].children.append(node)
        # Whoever else queued a key, its record and its call are this operation's too.
        others = list(new.keys() - {record.digest for record in records})
        records += self._read(_records(alias).filter(digest__in=others))
        unfinished_keys = [record.key for record in records if record.completed_at is None]
        calls += self._read(_calls(alias).filter(key__in=unfinished_keys))
        for record in records:
            if record.digest in new:
                new[record.digest].record = record
        for call in calls:
            if call.digest in new:
                new[call.digest].call = new[call.digest].call or call
        self._mark_discarded(alias, new, [each for each in past if each.was_discarded])
        return list(new.values())

    def _mark_discarded(self, alias: str, nodes: dict[UUID, Node], past: list[PastCall]) -> None:
        entries = visible(Reconciliation.objects.using(alias)).filter(action=Action.DISCARDED)
        found = self._read(entries.filter(command_id__in=[each.pk for each in past]))
        by_call = {entry.command_id: entry for entry in found}
        for each in past:
            node = nodes.get(each.digest)
            has_moved_on = node and (node.call or (node.record and not node.is_unfinished))
            if node and not has_moved_on:
                node.was_discarded = True
                node.discard = by_call.get(each.pk)

    def _add_steps(self, alias: str, nodes: list[Node]) -> None:
        operations = {node.record.command_id: node for node in nodes if node.record}
        by_operation = defaultdict(list)
        for step in self._read(_records(alias).filter(operation_id__in=list(operations))):
            by_operation[step.operation_id].append(Node(str(step.step_name), step.created_at, step))
        for command_id, node in operations.items():
            node.children += by_operation[command_id]

    def _read(self, rows: QuerySet[_Row]) -> list[_Row]:
        found = list(rows[: _MOST_ROWS + 1])
        self.is_cut |= len(found) > _MOST_ROWS
        return found[:_MOST_ROWS]


def _records(alias: str) -> QuerySet[Record]:
    return visible(Record.objects.using(alias)).only(*_COLUMNS).with_phase()


def _calls(alias: str) -> QuerySet[QueuedCall]:
    calls = visible(QueuedCall.objects.using(alias))
    return calls.defer("arguments", "failure_details").with_phase()


def past_calls(alias: str) -> QuerySet[PastCall]:
    is_kept = Q(expires_at=None) | Q(expires_at__gt=UtcNow())
    return PastCall.objects.using(alias).filter(seen_from_here(alias), is_kept)


def causes_of(record: Record) -> list[Record]:
    """Every operation that called or queued this function's key."""
    alias = alias_of(record)
    calls = _calls(alias).filter(key=record.key, digest=record.digest)
    ids = {record.parent_id}
    ids.update(calls.values_list("parent_id", flat=True)[:MOST_LEVELS])
    past = past_calls(alias).filter(digest=record.digest)
    ids.update(past.values_list("parent_id", flat=True)[:MOST_LEVELS])
    wanted = Q(command_id__in=list(ids - {None}))
    found = [row for each in _settings.databases() for row in _records(each).filter(wanted)]
    return sorted(found, key=lambda row: row.created_at)


def origin_of(cause: Record) -> Record:
    """The operation at the start of the chain that leads to this one."""
    for _ in range(MOST_LEVELS):
        parent = cause.parent
        if parent is None:
            break
        cause = parent
    return cause
