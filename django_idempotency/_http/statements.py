"""What a request's SQL shows: that it has written, or holds what ends with its transaction."""

import inspect
import re
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_started
from django.db import connections

from .._engine.context import running

# Comments may come first, as sqlcommenter and hints put them.
_START = r"(?:\s|/\*.*?\*/|--[^\n]*)*+"
_WRITE = re.compile(
    rf"{_START}(?:insert|update|delete|replace|merge|call|truncate"
    r"|with\b.*?\b(?:insert\s+into|delete\s+from|merge\s+into|update\s+\S+\s+(?:as|set)))\b",
    re.IGNORECASE | re.DOTALL,
)
_SAVEPOINT = re.compile(r"(ROLLBACK TO )?SAVEPOINT (\S+)")

_HINTS = ("for", "local", "lock", "set_config", "transaction")
_LOCK = re.compile(
    r"\bfor\s+(no\s+key\s+|key\s+)?(update|share)\b|advisory_xact_lock"
    r"|(^|(?<=;))\s*lock\s|\block\s+(table|in\s+share)\b"
)
_SETTING = re.compile(r"\bset\s+(local|transaction)\b|\bset_config\s*\(")
# Its last argument says whether the setting is local, and may be a parameter.
_FOR_SESSION = re.compile(r"set_config\s*\((?:[^()]|\([^()]*\))*,\s*(false|'f'|%(\(\w+\))?s)\s*\)")
# The hook of DRF's, ninja's and Django's authenticators, and what calls ninja's plain functions.
_AUTHENTICATING = {"authenticate", "_run_authentication"}


class LastingWrites:
    """An execute wrapper that knows whether a write has run which no savepoint has undone."""

    def __init__(self) -> None:
        self.would_last = False
        self._at_savepoint: dict[str, bool] = {}

    @contextmanager
    def watching(self, alias: str) -> Iterator[None]:
        # `execute_wrapper()` would pop the last, which by then may be one of the project's.
        wrappers = connections[alias].execute_wrappers
        wrappers.insert(0, self)
        try:
            yield
        finally:
            wrappers.remove(self)

    def __call__(
        self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
    ) -> Any:
        result = execute(sql, params, many, context)
        text = str(sql)
        savepoint = _SAVEPOINT.match(text)
        if savepoint and savepoint[1]:
            self.would_last = self._at_savepoint.get(savepoint[2], False)
        elif savepoint:
            self._at_savepoint[savepoint[2]] = self.would_last
        elif not self.would_last and _WRITE.match(text):
            self.would_last = _has_changed_rows(text, context)
        return result


def _has_changed_rows(sql: str, context: Any) -> bool:
    # SQLite counts the rows of a RETURNING clause only once they are fetched.
    is_uncounted = context["connection"].vendor == "sqlite" and "RETURNING" in sql.upper()
    return is_uncounted or context["cursor"].rowcount != 0


class _RequestWatcher:
    """An execute wrapper for what comes before the claim, under ATOMIC_REQUESTS."""

    def __init__(self) -> None:
        self.has_written = False
        # For each `atomic()` block, a statement whose lock or setting would end with it.
        self.held: dict[object, str] = {}

    def __call__(
        self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
    ) -> Any:
        blocks = context["connection"].atomic_blocks
        if blocks:
            self._note(str(sql).lower(), params, blocks)
        return execute(sql, params, many, context)

    def _note(self, sql: str, params: Any, blocks: list[object]) -> None:
        self.has_written = self.has_written or bool(_WRITE.match(sql))
        if "django_idempotency" in sql or not any(hint in sql for hint in _HINTS):
            return
        setting = _SETTING.search(_less_session_settings(sql, params))
        found = setting or _LOCK.search(sql)
        if not found:
            return
        if not setting and _expects_no_outer_transaction():
            blocks = blocks[-1:]
        self.held.update(dict.fromkeys(blocks, found[0].upper().strip("( \n")))


def _expects_no_outer_transaction() -> bool:
    """Authenticators and decorators serve any view, so they count only on their own `atomic()`."""
    if running.get(None) is None:
        return True
    frames = walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name in _AUTHENTICATING for frame, _line in frames)


def _less_session_settings(sql: str, params: Any) -> str:
    """Without the `set_config` calls that outlast a transaction."""
    values = params.values() if isinstance(params, dict) else params
    flags = {each for each in values if type(each) is bool} if isinstance(params, Sized) else None

    def unless_local(call: re.Match[str]) -> str:
        is_parameter = call[1].startswith("%")
        return call[0] if is_parameter and flags != {False} else ""

    return _FOR_SESSION.sub(unless_local, sql)


def watch(alias: str) -> _RequestWatcher:
    wrappers = connections[alias].execute_wrappers
    for wrapper in wrappers:
        if isinstance(wrapper, _RequestWatcher):
            return wrapper
    watcher = _RequestWatcher()
    wrappers.insert(0, watcher)  # `execute_wrapper()` pops the last.
    return watcher


def watch_requests() -> None:
    """At start-up. A project without ATOMIC_REQUESTS pays nothing."""
    if _atomic_aliases():
        request_started.connect(_begin_watching)


def _begin_watching(**kwargs: Any) -> None:
    """At each request's start, since a decorator around a view runs before any code of ours."""
    for alias in _atomic_aliases():
        watcher = watch(alias)
        watcher.has_written = False
        watcher.held.clear()


def _atomic_aliases() -> list[str]:
    return [alias for alias, options in connections.settings.items() if options["ATOMIC_REQUESTS"]]


def has_written(alias: str) -> bool:
    """Whether this request has written in a transaction so far."""
    return watch(alias).has_written


def require_nothing_held(alias: str, view_name: str) -> None:
    """Call it before the request's transaction commits ahead of the handler."""
    statement = watch(alias).held.get(connections[alias].atomic_blocks[-1])
    if statement:
        raise ImproperlyConfigured(
            f"The checks of {view_name}, or a decorator around it, ran {statement}. That ends with "
            "the request's transaction, which in this mode commits before the handler. Run it in "
            "the handler or its steps, or give the view a receipt."
        )
