"""The transactions of ATOMIC_REQUESTS, opened in Django's place so that a mode can end them."""

import re
from collections.abc import Callable, Sequence, Sized
from contextlib import ExitStack
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_started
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

    def shield_caller(self, aliases: Sequence[str]) -> None:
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


# What a view's checks set up for its handler, and would lose with their transaction

_HINTS = ("for", "local", "lock", "set_config", "transaction")
_ENDS_WITH_TRANSACTION = re.compile(
    r"\bfor\s+(no\s+key\s+|key\s+)?(update|share)\b|advisory_xact_lock"
    r"|(^|(?<=;))\s*lock\s|\block\s+(table|in\s+share)\b"
    r"|\bset\s+(local|transaction)\b|\bset_config\s*\("
)
# Its last argument says whether the setting is local, and may be a parameter.
_FOR_SESSION = re.compile(r"set_config\s*\((?:[^()]|\([^()]*\))*,\s*(false|'f'|%(\(\w+\))?s)\s*\)")


class _Watcher:
    """An execute wrapper that remembers the last such statement of the current request."""

    inside = outside = ""
    # The `atomic()` blocks that `inside` ran in. Those of middleware may have ended since.
    blocks: Sequence[object] = ()

    def __call__(self, execute: Callable[..., Any], sql: Any, *args: Any) -> Any:
        text = str(sql).lower()
        is_likely = any(map(text.__contains__, _HINTS)) and "django_idempotency" not in text
        if found := is_likely and _ENDS_WITH_TRANSACTION.search(_less_session(text, args[0])):
            statement = found[0].upper().strip("( \n")
            if blocks := args[-1]["connection"].atomic_blocks:
                self.inside, self.blocks = statement, list(blocks)
            else:
                self.outside = statement
        return execute(sql, *args)


def _less_session(sql: str, params: Any) -> str:
    """Without the `set_config` calls that outlast a transaction."""
    values = params.values() if isinstance(params, dict) else params
    flags = {each for each in values if type(each) is bool} if isinstance(params, Sized) else None
    return _FOR_SESSION.sub(
        lambda call: "" if call[1][0] != "%" or flags == {False} else call[0], sql
    )


def _watcher(alias: str) -> _Watcher:
    wrappers = connections[alias].execute_wrappers
    if not (found := [each for each in wrappers if isinstance(each, _Watcher)]):
        wrappers.insert(0, new := _Watcher())  # `execute_wrapper()` pops the last.
        return new
    return found[0]


def watch_requests() -> None:
    """At start-up. A project without ATOMIC_REQUESTS pays nothing."""
    if aliases_for(None):
        request_started.connect(_begin_watching)


def _begin_watching(**kwargs: Any) -> None:
    """At each request's start, since a decorator around a view runs before any code of ours."""
    for alias in aliases_for(None):
        vars(_watcher(alias)).clear()


def require_nothing_before(aliases: Sequence[str], view_name: str) -> None:
    """Call it when the request's transactions begin."""
    for watcher in map(_watcher, aliases):
        statement, watcher.outside = watcher.outside, ""
        if statement:
            raise ImproperlyConfigured(
                f"{statement} ran before {view_name}, outside the transaction of ATOMIC_REQUESTS, "
                "which a protected view opens itself. Move it into the view's dispatch or checks, "
                "or below @idempotent."
            )


def require_nothing_held(aliases: Sequence[str], view_name: str) -> None:
    """Call it before they commit ahead of the handler."""
    for alias in aliases:
        if connections[alias].atomic_blocks[-1] in (watcher := _watcher(alias)).blocks:
            raise ImproperlyConfigured(
                f"The checks of {view_name} ran {watcher.inside}, which ends with their "
                "transaction, and in this mode that commits before the handler. Run it in the "
                "handler or its steps, or give the view a receipt."
            )
