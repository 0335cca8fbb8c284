"""A tree, as `tree.html` shows it. Many calls of one function are summed up."""

from collections import Counter, defaultdict
from collections.abc import Callable
from uuid import UUID

from django.db.models.functions import Length
from django.utils.translation import gettext as _

from .._phases import Phase
from ..models import Record
from . import _display, _stored
from ._display import Context
from ._rows import Row, alias_of
from ._tree import Node, Tree

# Of one function under one operation, and of the unfinished work at the top of the page.
_MOST_LISTED = 10
_MOST_SHOWN = 200
_LONGEST_RESULT = 120
# Encryption adds to a result's length.
_LONGEST_STORED = 200


class TreeView:
    def __init__(
        self,
        tree: Tree,
        link_to: Callable[[Row | None], str],
        *,
        with_results: bool,
        with_trail: bool,
    ) -> None:
        self._link_to = link_to
        self._with_trail = with_trail
        self._room = _MOST_SHOWN
        self._with_a_result: list[tuple[Record, Context]] = []
        self.nodes = self._children_of(tree.root)
        self.is_cut = tree.is_cut or self._room < 0
        unfinished = [
            node
            for node in tree.root.with_descendants()
            if node is not tree.root and node.is_unfinished and not _is_step(node)
        ]
        self.unfinished = [self._describe(node) for node in unfinished[:_MOST_LISTED]]
        self.more_unfinished = len(unfinished) - len(self.unfinished)
        if with_results:
            self._add_results()

    def _children_of(self, parent: Node) -> list[Context]:
        by_name = defaultdict(list)
        for child in parent.children:
            by_name[child.name].append(child)
        shown = []
        for child in parent.children:
            alike = by_name[child.name]
            if len(alike) <= _MOST_LISTED:
                shown += self._with_children([child])
            elif child is alike[0]:
                shown.append(self._summed_up(alike))
        return shown

    def _with_children(self, nodes: list[Node]) -> list[Context]:
        shown = []
        for node in nodes:
            self._room -= 1
            if self._room >= 0:
                context = self._describe(node)
                # A result needs the permission for its record's own page too.
                if node.record and node.record.completed_at and self._link_to(node.record):
                    self._with_a_result.append((node.record, context))
                context["children"] = self._children_of(node)
                shown.append(context)
        return shown

    def _summed_up(self, alike: list[Node]) -> Context:
        """Only those with unfinished work, at any depth, are listed."""
        with_unfinished_work = [
            node for node in alike if any(each.is_unfinished for each in node.with_descendants())
        ]
        return {
            "name": alike[0].name,
            "time": alike[0].time,
            "counts": Counter(map(_badge_of, alike)).most_common(),
            "children": self._with_children(with_unfinished_work[:_MOST_LISTED]),
        }

    def _describe(self, node: Node) -> Context:
        row = node.shown_row
        context: Context = {
            "name": node.name,
            "is_step": _is_step(node),
            "badge": _badge_of(node),
            "time": (node.record and node.record.completed_at) or node.time,
            "url": self._link_to(row or node.discard),
        }
        keyed = row or node.discard
        if keyed and not _is_step(node):
            context["key"] = _display.key(keyed)
        if row and node.is_unfinished:
            context["failure"] = _display.failure(row)
        if node.discard and self._with_trail:
            context["discard"] = node.discard
        return context

    def _add_results(self) -> None:
        by_alias: dict[str, dict[UUID, Context]] = defaultdict(dict)
        for record, context in self._with_a_result:
            by_alias[alias_of(record)][record.digest] = context
        for alias, contexts in by_alias.items():
            records = Record.objects.using(alias).filter(digest__in=list(contexts))
            short = records.alias(size=Length("response_body")).filter(size__lte=_LONGEST_STORED)
            for record in short:
                contexts[record.digest]["result"] = _short_result(record)


def _short_result(record: Record) -> str:
    text = _stored.on_one_line(_stored.read(record).result)
    # Most functions return nothing, but a step's None may be how it says "refused".
    is_nothing = text == "null" and not record.is_step
    return "" if is_nothing or len(text) > _LONGEST_RESULT else text


def _is_step(node: Node) -> bool:
    return node.record is not None and node.record.is_step


def _badge_of(node: Node) -> str:
    row = node.shown_row
    if node.was_discarded:
        return _display.badge_of(Phase.DISCARDED, _display.LABELS[Phase.DISCARDED])
    return _display.badge(row) if row else _display.badge_of(Phase.EXPIRED, _("Purged"))
