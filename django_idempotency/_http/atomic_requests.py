"""The transactions of ATOMIC_REQUESTS, which a mode may have to end before Django would.

Django opens them as for any view, so the decorators around a view share them. An `atomic()` block
keeps its state on the connection. So one block can be ended, and another begun in its place for
Django to end.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from django.db import Error, connections, transaction

from . import statements


class RequestTransactions:
    """Without ATOMIC_REQUESTS it has no aliases, and each method does nothing."""

    def __init__(self) -> None:
        self._aliases: Sequence[str] = ()
        self.open_aliases: Sequence[str] = ()
        # Closing it ends the open transactions.
        self.stack = ExitStack()
        self.are_adopted = False
        self._is_doomed = False

    @contextmanager
    def adopted(self, aliases: Sequence[str]) -> Iterator[None]:
        """Take those that Django has opened, and leave it as many to end."""
        self._aliases = [alias for alias in aliases if connections[alias].in_atomic_block]
        self.are_adopted = True
        self._count_as_open()
        for alias in self._aliases:
            self.stack.push(transaction.atomic(alias))
        try:
            yield
        finally:
            self.begin()
            self.stack.pop_all()

    @contextmanager
    def opened(self, aliases: Sequence[str]) -> Iterator[None]:
        """Transactions of our own, where Django has opened none for this view."""
        with self.opened_on_demand(aliases):
            for alias in aliases:
                statements.watch(alias)
            self.begin()
            yield

    @contextmanager
    def opened_on_demand(self, aliases: Sequence[str]) -> Iterator[None]:
        """DRF marks whichever transaction is open for rollback. That must not be a caller's."""
        self._aliases = aliases
        with ExitStack() as ending:
            ending.push(self.end)
            yield

    def begin(self) -> None:
        """Unless they are open."""
        if self.open_aliases or not self._aliases:
            return
        with ExitStack() as begun:
            for alias in self._aliases:
                begun.enter_context(transaction.atomic(alias))
            self._count_as_open()
            self.stack.push(begun.pop_all())

    def begin_if_possible(self) -> None:
        """A refusal needs no database, and may be due to an outage."""
        with suppress(Error):
            self.begin()

    def end(self, kind: Any = None, error: Any = None, traceback: Any = None) -> None:
        """As an `atomic()` block ends: it commits, unless there is an error or it is marked."""
        if self._is_doomed:
            for alias in self.open_aliases:
                transaction.set_rollback(True, alias)
        self.stack.__exit__(kind, error, traceback)

    def doom(self) -> None:
        """Have them roll back when they end. This touches no connection."""
        self._is_doomed = True

    def roll_back(self) -> None:
        for alias in self.open_aliases:
            transaction.set_rollback(True, alias)
        self.end()

    def _count_as_open(self) -> None:
        self.open_aliases = self._aliases
        self.stack.callback(self._count_as_ended)

    def _count_as_ended(self) -> None:
        self.open_aliases = ()


def aliases_for(view: Any) -> list[str]:
    """Those on which the project wants a transaction around this view."""
    # Through a tuple, since `_EveryAlias` answers that it holds anything.
    exempt = tuple(getattr(view, "_non_atomic_requests", ()))
    return [
        alias
        for alias, options in connections.settings.items()
        if options["ATOMIC_REQUESTS"] and alias not in exempt
    ]


# Django refuses to open them around an async view, so there we do it.


class _EveryAlias(set[str]):
    """Tells Django to skip every alias, and still collects the project's own exemptions."""

    def __contains__(self, alias: object) -> bool:
        return True


def take_over(async_view: Any) -> None:
    exempt = getattr(async_view, "_non_atomic_requests", ())
    async_view._non_atomic_requests = _EveryAlias(exempt)


def is_taken_over(view: Any) -> bool:
    return isinstance(getattr(view, "_non_atomic_requests", None), _EveryAlias)
