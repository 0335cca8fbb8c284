"""Resumable mode: a reservation whose failure leaves it for the next attempt to take over."""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial

from django.core.exceptions import ImproperlyConfigured

from .. import _codes
from .._db.rows import Result, Row
from .._db.store import Store
from . import outcome, reservation
from .attempt import Attempt
from .operation import Rules, TurnedAway
from .steps import Steps
from .work import Ending, Work


def run(
    attempt: Attempt, rules: Rules, work: Work, store: Store, reached: Collection[str] = ()
) -> Row | None:
    reservation.require_own_commits(work, store)
    for block in work.blocks.values():
        block.commit()  # For good: each step commits by itself.
    store.keeps_step_results = rules.keeps_result
    steps = Steps(attempt, rules, store)
    stepped = _Stepped(work, attempt, steps)
    take_key = partial(_take_key, attempt, work, store, steps, reached)
    try:
        row = reservation.run(attempt, rules, stepped, store, take_key)
    except Exception as error:
        if attempt.is_late:
            raise TurnedAway(_codes.IN_PROGRESS) from error
        raise
    finally:
        if attempt.is_late:
            steps.end_late()
    if attempt.is_late:
        raise TurnedAway(_codes.IN_PROGRESS)
    if not (row or attempt.is_stored or attempt.no_effect or stepped.has_failed):
        # Another attempt will store a result, or has, and it may differ from this one.
        raise TurnedAway(_codes.UNAVAILABLE)
    return row


def _take_key(
    attempt: Attempt, work: Work, store: Store, steps: Steps, reached: Collection[str]
) -> Row | None:
    row = store.take_key()
    if not (row and row.is_resumable and row.fingerprint == store.claim.fingerprint):
        return row
    work.authorise(row)
    unheld = store.claim
    if not store.take_over(row):
        # Another attempt was quicker, or `resume_within` has just run out.
        if (row := store.take_key()) and row.is_resumable:
            raise TurnedAway(_codes.IN_PROGRESS)
        return row
    try:
        steps.resume(reached)
    except BaseException:
        store.give_back()
        store.claim, store.took_over = unheld, False
        raise
    attempt.command_id = store.claim.command_id
    return None


class _Stepped(Work):
    """The adapter's work, whose ending counts only as far as its steps allow."""

    has_failed = False

    def __init__(self, work: Work, attempt: Attempt, steps: Steps) -> None:
        self._work, self._attempt, self._steps = work, attempt, steps

    def run(self) -> Ending:
        attempt, steps = self._attempt, self._steps
        attempt.steps = steps
        try:
            ending = self._work.run()
        except Exception as error:
            raise self._judge_error(error)  # noqa: B904 (it is the error itself, or chained to it)
        finally:
            attempt.steps, self.summary = None, self._work.summary
            attempt.no_effect = attempt.no_effect and not steps.have_begun
        if steps.refusal:
            raise steps.refusal
        if steps.running:
            raise ImproperlyConfigured(
                "The operation returned while a step was still running. Wait for each step."
            )
        if steps.raised and (steps.have_begun or ending is not Ending.CLIENT_ERROR):
            name, cause = steps.raised
            raise self._work.as_failure(_unfinished(name, cause))
        self.has_failed = ending is Ending.FAILURE
        if not self.has_failed:
            steps.require_retraced()
        return ending

    def _judge_error(self, error: Exception) -> Exception:
        steps = self._steps
        if steps.refusal:
            return steps.refusal
        if not steps.have_begun:
            return error
        if outcome.is_client_error(error, self._work) and not steps.raised:
            steps.require_retraced()
        # A 4xx would tell the client to use a new key, though some of the work is done.
        return self._work.as_failure(error)

    def is_client_error(self, error: Exception) -> bool:
        return not self._steps.have_begun and self._work.is_client_error(error)

    def answer(self, client_error: Exception) -> bool:
        with ExitStack() as stack:
            # A framework may doom whichever transaction is open. That must not be a TestCase's.
            for block in self._work.blocks.values():
                stack.enter_context(block)
            return self._work.answer(client_error)

    def result(self) -> Result:
        return self._work.result()

    def object_is_hidden(self) -> bool:
        return self._work.object_is_hidden()


def _unfinished(name: str, cause: BaseException) -> Exception:
    error = RuntimeError(
        f"The step {name!r} raised, yet the operation returned. An exception is not a result: "
        "let it propagate, and return expected outcomes, such as a declined card, as values."
    )
    error.__cause__ = cause
    return error
