"""A receipt whose `on_commit` hook raises has committed all the same. Its record says so."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from django.db import Error

from .._db.hooks import commit_hooks, wrap_commit_hooks
from .._db.store import Store
from .._db.transactions import with_retries
from .._text import dotted_name
from . import events
from .work import Work

_RECEIPTS = "_idempotency_receipts"


def watch_hooks(work: Work, store: Store) -> None:
    """A transaction's receipts share one wrapper for each hook, or thousands would nest."""
    watched = (hook for hook in commit_hooks(store.connection) if _is_watched(hook))
    receipts = getattr(next(watched, None), _RECEIPTS, [])
    wrap_commit_hooks(store.connection, partial(_saving_its_failure, receipts))
    receipts.append((work, store))


def _is_watched(hook: Any) -> bool:
    return _RECEIPTS in getattr(hook, "__dict__", ())  # A mock or a proxy has any attribute.


def _saving_its_failure(
    receipts: list[tuple[Work, Store]], hook: Any, robust: bool
) -> Callable[[], None]:
    if _is_watched(hook):
        return hook
    earlier = len(receipts)  # These had ended before the hook was added.

    @wraps(hook)
    def run_hook() -> None:
        try:
            hook()
        except Exception as error:
            if robust:
                raise  # Django logs it and goes on to the next hook.
            failure = error
            for work, store in receipts[earlier:]:
                _save_hook_failure(store, hook, error)
                # The commit may be that of an outer transaction, long after the core has returned.
                failure = work.as_failure(failure)
            raise failure  # noqa: B904 (it is the error itself, or chained to it)
        except BaseException as error:  # Such as CancelledError, when an ASGI client hangs up.
            for _, store in receipts[earlier:]:
                _save_hook_failure(store, hook, error)
            raise

    setattr(run_hook, _RECEIPTS, receipts)
    return run_hook


def _save_hook_failure(store: Store, hook: Any, error: BaseException) -> None:
    failure = f"{dotted_name(error)} ({dotted_name(getattr(hook, 'func', hook))})"
    try:
        with_retries(store.alias, partial(store.mark_hook_failed, failure))
    except Error as store_error:
        events.log_store_failure(store.claim, store_error)
    events.log_hook_failure(store.claim, failure)
