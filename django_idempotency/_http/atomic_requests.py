"""The transactions of ATOMIC_REQUESTS, which a mode may have to end before Django would.

Django opens them as for any view, so the decorators around a view share them. An `atomic()` block
keeps its state on the connection. So one block can be ended, and another begun in its place for
Django to end.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from traceback import walk_stack
from types import TracebackType
from typing import Any

from django.db import Error, connections, transaction

from . import statements

# The code of the function that `atomic()` puts around a view.
_ATOMIC_WRAPPER = transaction.atomic(lambda: None).__code__
_ROLLED_BACK = "_idempotency_rolled_back"


class RequestTransactions:
    """Without ATOMIC_REQUESTS it has no aliases, and each method does nothing."""

    def __init__(self) -> None:
        self._aliases: Sequence[str] = ()
        self.open_aliases: Sequence[str] = ()
        self.are_adopted = False
        # They must roll back, though no connection has been told so yet.
        self.are_doomed = False
        # Those on which the project's code has asked for a rollback.
        self._marked_aliases: set[str] = set()
        # Closing this ends the open transactions.
        self._blocks = ExitStack()

    @contextmanager
    def adopted(self, aliases: Sequence[str]) -> Iterator[None]:
        """Take those that Django has opened, and leave it as many to end."""
        self._aliases = aliases
        self.are_adopted = True
        self._count_as_open()
        for alias in aliases:
            # Django's block is on the connection, so any `Atomic` object can end it.
            self._blocks.push(transaction.atomic(alias))
        try:
            yield
        finally:
            self._leave_to_django()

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
            self._blocks.push(begun.pop_all())

    def begin_if_possible(self) -> None:
        """A refusal needs no database, and may be due to an outage."""
        with suppress(Error):
            self.begin()

    def begin_inside_callers(self) -> None:
        """Savepoints, if the view's caller has transactions open."""
        if all(connections[alias].in_atomic_block for alias in self._aliases):
            self.begin()

    def hand_over(self) -> ExitStack:
        """For a receipt to share. They count as open until it closes what this returns."""
        return self._blocks.pop_all()

    def end(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        """As an `atomic()` block ends: it commits, unless there is an error or it is marked."""
        self._marked_aliases.update(filter(transaction.get_rollback, self.open_aliases))
        if self.are_doomed:
            self._mark_for_rollback()
        self._blocks.__exit__(kind, error, traceback)

    def note_rollback_on(self, response: Any) -> None:
        """A response's attributes are stored, so its replay can have the same effect."""
        if self._marked_aliases:
            setattr(response, _ROLLED_BACK, True)

    def repeat_rollback_of(self, replay: Any) -> None:
        """What the decorators write around a replayed error rolls back, as it did at first."""
        if hasattr(replay, _ROLLED_BACK):
            self._marked_aliases.update(self._aliases)

    def doom(self) -> None:
        """Have them roll back when they end. This touches no connection."""
        self.are_doomed = bool(self.open_aliases)

    def roll_back(self) -> None:
        self._mark_for_rollback()
        self._blocks.close()

    def _mark_for_rollback(self) -> None:
        for alias in self.open_aliases:
            transaction.set_rollback(True, alias)

    def _count_as_open(self) -> None:
        self.open_aliases = self._aliases
        self._blocks.callback(self._count_as_ended)

    def _count_as_ended(self) -> None:
        self.open_aliases = ()

    def _leave_to_django(self) -> None:
        if self.open_aliases:
            self._blocks.pop_all()  # They stay open.
        else:
            for alias in self._aliases:
                _begin_for_django(alias)
        # The decorators around the view must find the request as doomed as the view left it.
        for alias in self._marked_aliases:
            transaction.set_rollback(True, alias)


def _begin_for_django(alias: str) -> None:
    block = transaction.atomic(alias)
    try:
        block.__enter__()
    except Error:
        connection = connections[alias]
        if connection.in_atomic_block:
            raise
        # The database is down, yet the client must get its answer. Django ends a block without
        # the database if its connection was closed inside it.
        connection.close()
        connection.in_atomic_block = True
        connection.closed_in_transaction = True
        connection.atomic_blocks.append(block)


def are_opened_by_django() -> bool:
    """False if middleware has called the view itself, as from `process_view`."""
    frames = walk_stack(inspect.currentframe())
    wrappers = (frame for frame, _line in frames if frame.f_code is _ATOMIC_WRAPPER)
    return any(isinstance(frame.f_locals["self"], transaction.Atomic) for frame in wrappers)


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
