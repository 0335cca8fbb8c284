"""What `assert_idempotent` does: one clean run, then a crash and a retry at each moment."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple
from uuid import uuid4

from django.dispatch import Signal

from .. import exceptions, signals
from .._clock import UtcNow
from .._engine.handlers import result_not_storable
from .._phases import STOPPED, Mode, Phase, in_phase
from ..models import Reservation
from .calls import NewCalls
from .crash import Crash

_A_RESULT = "a result"
_STREAMED = object()


class _Answer(NamedTuple):
    # This is a response's status, a refusal's code, or `_A_RESULT` if a function returned.
    outcome: int | str
    # A replay must repeat this. It is `_STREAMED` for a body that cannot be compared.
    content: object


class _Failure(NamedTuple):
    message: str
    retry_ran_a_step: bool


class Trial:
    # `_check_replay` sets these two, from the run without a crash.
    _usual_outcome: int | str
    _completion: signals.Event

    def __init__(self, send: Callable[[str], Any], effects: Callable[[], int], expect: int) -> None:
        self._send = send
        self._effects = effects
        self._expect = expect

    def run(self) -> None:
        __tracebackhide__ = True  # pytest then shows the test's own line, and not this frame.
        with _failing_for_unstorable_results():
            self._check_replay()
        failures: list[_Failure] = []
        for moment in count():
            crash = Crash(at=moment)
            failure = self._crash_and_retry(crash)
            if crash.point is None:  # The operation has no more moments.
                break
            if failure is None:
                continue
            # Only a retry that runs no step shows that an effect is outside them all. So such a
            # failure is reported first, since its advice is the better one.
            if not failure.retry_ran_a_step:
                raise AssertionError(failure.message)
            failures.append(failure)
        if failures:
            raise AssertionError(failures[0].message)
        if moment == 0:
            raise AssertionError(
                "No SQL ran in this thread, so nothing could be crashed. "
                "Make the request with a test client, not through a live server."
            )

    def _crash_and_retry(self, crash: Crash) -> _Failure | None:
        """Send a new key and crash, and then send it again. Return what went wrong."""
        __tracebackhide__ = True
        key = str(uuid4())
        effects_before = self._effects()
        records = Reservation.objects.using(self._completion.database)
        unresolved = records.filter(in_phase(Phase.RUNNING, *STOPPED))
        earlier_digests = list(unresolved.values_list("digest", flat=True))
        calls = NewCalls()
        with crash.armed():
            self._send(key)
            calls.run(crash)
        if crash.point is None:
            return None

        # The retry comes late, when the crashed attempt's time to report back has run out.
        left_by_crash = records.exclude(digest__in=earlier_digests)
        left_by_crash.running().update(abandon_at=UtcNow())
        with _listening(signals.refused) as refusals, _listening(signals.completed) as completions:
            outcome = self._answer(key).outcome
            calls.run()

        stopped = left_by_crash.indeterminate().exclude(mode=Mode.RESERVATION).first()
        if stopped:
            message = (
                f"After a crash {crash.point}, {stopped.view_name} needs a person, since "
                f"{stopped.failure}. A retry must reach the same steps, so make a check that "
                "may end it early its first step."
            )
            return _Failure(message, retry_ran_a_step=False)
        happened = self._effects() - effects_before
        excess = happened - self._expect
        if excess == 0 and outcome == self._usual_outcome:
            return None
        # It is right to refuse the retry of a reservation that the crash left indeterminate.
        in_doubt = left_by_crash.indeterminate().filter(mode=Mode.RESERVATION)
        if excess <= 0 and refusals and in_doubt.exists():
            return None
        ran_a_step = len(completions) > 1
        if excess > 0:
            fix = self._fix_for_repeated_effect(crash, ran_a_step)
        else:
            fix = self._fix_for_failed_retry(outcome)
        message = (
            f"After a crash {crash.point}, the retry got {outcome} and the operation had "
            f"{happened} effect(s). {fix}"
        )
        return _Failure(message, ran_a_step)

    def _answer(self, key: str) -> _Answer:
        try:
            returned = self._send(key)
        except exceptions.Refused as refusal:
            return _Answer(refusal.code, None)
        if not hasattr(returned, "status_code"):
            return _Answer(_A_RESULT, returned)
        if returned.streaming:
            return _Answer(returned.status_code, _STREAMED)
        return _Answer(returned.status_code, returned.content)

    def _check_replay(self) -> None:
        """Send one key twice, without a crash."""
        __tracebackhide__ = True
        key = str(uuid4())
        effects_before = self._effects()
        calls = NewCalls()
        with _listening(signals.completed) as completions:
            first = self._answer(key)
        self._usual_outcome = first.outcome
        if first.outcome == _A_RESULT and completions and completions[-1].status:
            raise AssertionError("send(key) must return the response.")
        calls.run()
        for call in calls.remaining():
            if call.failure:
                raise AssertionError(f"The queued call of {call.name} failed: {call.failure}.")
        happened = self._effects() - effects_before
        if happened != self._expect:
            raise AssertionError(
                f"The first attempt got {first.outcome} and had {happened} effect(s), "
                f"not {self._expect}. "
                "send(key) must succeed, and effects() must count one for each success, or else "
                "expect= must say how many."
            )

        calls = NewCalls()
        with _listening(signals.replayed) as replays:
            second = self._answer(key)
        calls.run()
        happened = self._effects() - effects_before
        sent_twice = f"Sent twice with one key, the operation had {happened} effect(s)."
        if not completions:
            raise AssertionError(
                f"{sent_twice} No key was stored: put @idempotent on the view, and send the key in "
                "the header that its policy reads. For a function, use @once."
            )
        if happened != self._expect:
            raise AssertionError(
                f"{sent_twice} Send exactly the same request, as the same caller, for the same key."
            )
        if first.content is not _STREAMED and (not replays or second.content != first.content):
            raise AssertionError(
                f"The retry got {second.outcome}, and not the first response again. "
                "send(key) must make the same request for the same key, and authorize_replay or "
                "get_object must still let the caller in."
            )
        # Only a request's event has a status. A function's comes after those of its inner calls.
        of_requests = [event for event in completions if event.status]
        self._completion = of_requests[0] if of_requests else completions[-1]

    def _fix_for_repeated_effect(self, crash: Crash, ran_a_step: bool) -> str:
        mode = self._completion.mode
        database = self._completion.database
        if crash.call:
            return (
                f"The queued function {crash.call} has an effect that it may repeat. Send the "
                "provider a downstream_key and count what it would keep, or use a reservation."
            )
        if mode == Mode.RESUMABLE and ran_a_step:
            return (
                "The effect is in a step that may run again. Make that step a reservation, or "
                "send the provider a downstream_key and count what it would keep."
            )
        if mode == Mode.RESUMABLE:
            return "The effect sits outside any step, so each attempt has it. Move it into a step."
        if mode == Mode.RESERVATION:
            return "The effect comes before the key is claimed. Move it into the handler."
        others = sorted(crash.databases_written - {database})
        if others:
            return (
                f"The code writes to the database {others[0]!r}, but its receipt covers only "
                f"{database!r}. Write to one database, or use a reservation."
            )
        return (
            "The effect is outside the receipt's transaction, as an e-mail or an HTTP call is. "
            "Move it to a once function, and queue that with later()."
        )

    def _fix_for_failed_retry(self, outcome: int | str) -> str:
        usual = self._usual_outcome
        if outcome != usual and self._completion.mode == Mode.RESUMABLE:
            return (
                "A retry must reach the same steps. Move any check that the first step's writes "
                "can fail into that step."
            )
        if outcome != usual:
            return f"send(key) must be able to get {usual} for every key: give it more data."
        return (
            "A success was reported for an effect that was lost, as on_commit hooks are in a "
            "crash. Move it to a once function, and queue that with later()."
        )


@contextmanager
def _failing_for_unstorable_results() -> Iterator[None]:
    problems: list[str] = []

    def receive(name: str, why: str, **kwargs: Any) -> None:
        problems.append(f"The result of {name} is lost to every retry. {why}")

    result_not_storable.connect(receive)
    try:
        yield
    finally:
        result_not_storable.disconnect(receive)
        if problems:
            raise AssertionError(problems[0]) from None


@contextmanager
def _listening(signal: Signal) -> Iterator[list[signals.Event]]:
    events: list[signals.Event] = []

    def receive(event: signals.Event, **kwargs: Any) -> None:
        events.append(event)

    signal.connect(receive)
    try:
        yield events
    finally:
        signal.disconnect(receive)
