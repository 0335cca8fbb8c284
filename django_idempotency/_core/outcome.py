"""What came of the work. The modes act on what is decided here."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from django.db import Error

from .. import _codes
from .._db.errors import is_transient
from .._db.hooks import raised_by_commit_hook
from .._db.watch import Watch, is_doomed
from .attempt import Attempt
from .operation import Rules, TurnedAway
from .work import Ending, Work


def perform(work: Work, attempt: Attempt, watches: Sequence[Watch]) -> Ending:
    """Run the work. A success whose writes were lost by accident raises instead."""
    with ExitStack() as stack:
        for watch in watches:
            stack.enter_context(watch)
        ending = work.run()
    if ending is Ending.SUCCESS and not attempt.no_effect:
        for watch in watches:
            if not watch.deliberate:
                watch.require_intact()
    return ending


def writes_stand(ending: Ending, attempt: Attempt, rules: Rules, watch: Watch) -> bool:
    """Whether work that returned inside a receipt meant it to commit."""
    if attempt.no_effect or watch.deliberate:
        return False
    if ending is Ending.CLIENT_ERROR:
        return rules.commit_client_errors and not is_doomed(watch.connection)
    return ending is Ending.SUCCESS


# A commit hook raises after the writes have committed. So its error is never the caller's fault,
# never invites a retry, and never reaches the caller as if nothing had happened.


def is_client_error(error: Exception, work: Work) -> bool:
    return work.is_client_error(error) and not raised_by_commit_hook(error)


@contextmanager
def unavailable_if_transient() -> Iterator[None]:
    try:
        yield
    except Error as error:
        if is_transient(error) and not raised_by_commit_hook(error):
            raise TurnedAway(_codes.UNAVAILABLE) from error
        raise


@contextmanager
def escaping(work: Work) -> Iterator[None]:
    """Around all that the core does, for the errors that leave it."""
    try:
        yield
    except Exception as error:
        # A framework may doom whichever transaction is open. That must not be a TestCase's.
        for block in work.blocks.values():
            if block.connection.in_atomic_block:
                block.begin()
        if raised_by_commit_hook(error):
            raise work.as_failure(error)  # noqa: B904 (it is the error itself, or chained to it)
        raise
