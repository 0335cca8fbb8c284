"""The transactions of ATOMIC_REQUESTS, opened in Django's place so that a mode can end them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from django.db import connections, transaction


class RequestTransactions(ExitStack):
    """`close()` commits them, and they can then be begun again."""

    aliases: Sequence[str] = ()

    def begin(self, aliases: Sequence[str]) -> None:
        self.callback(setattr, self, "aliases", ())
        for alias in aliases:
            self.enter_context(transaction.atomic(alias))
        self.aliases = aliases

    def adopt(self, aliases: Sequence[str]) -> None:
        """Take those that Django has opened. The caller must give Django others to end."""
        self.callback(setattr, self, "aliases", ())
        for alias in aliases:
            self.push(transaction.atomic(alias))
        self.aliases = aliases

    def roll_back(self) -> None:
        for alias in self.aliases:
            transaction.set_rollback(True, alias)
        self.close()

    def shield(self, aliases: Sequence[str]) -> None:
        """DRF marks whichever transaction is open for rollback. That must not be a caller's."""
        if not self.aliases:
            self.begin([alias for alias in aliases if connections[alias].in_atomic_block])


class _EveryAlias(set[str]):
    """Tells Django to skip every alias, and still collects the project's own exemptions."""

    def __contains__(self, alias: object) -> bool:
        return True


def take_over(view: Any) -> None:
    view._non_atomic_requests = _EveryAlias(getattr(view, "_non_atomic_requests", ()))


def is_taken_over(view: Any) -> bool:
    return isinstance(getattr(view, "_non_atomic_requests", None), _EveryAlias)


def aliases_for(view: Any) -> list[str]:
    """Those on which the project wants a transaction around this view."""
    exempt = tuple(getattr(view, "_non_atomic_requests", ()))
    return [
        alias
        for alias, options in connections.settings.items()
        if options["ATOMIC_REQUESTS"] and alias not in exempt
    ]
