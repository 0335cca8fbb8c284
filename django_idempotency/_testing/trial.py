"""What `assert_idempotent` does: one clean run, then a crash and a retry at each moment."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any
from uuid import uuid4

from django.dispatch import Signal

from .. import exceptions, signals
from .._clock import UtcNow
from .._phases import UNRESOLVED
from ..models import Reservation
from .calls import NewCalls
from .crash import Crash

_A_RESULT, _STREAMED = "a result", object()


class Trial:
    def __init__(self, send: Callable[[str], Any], effects: Callable[[], int], expect: int) -> None:
        self._send, self._effects, self._expect = send, effects, expect

    def run(self) -> None:
        __tracebackhide__ = True
        self._check_replay()
        records = Reservation.objects.using(self._event.database)
        faults: list[str] = []
        for moment in count():
            key, before, crash = str(uuid4()), self._effects(), Crash(at=moment)
            earlier = list(records.filter(state__in=UNRESOLVED).values_list("digest", flat=True))
            calls = NewCalls()
            with crash.armed():
                self._send(key)
                calls.run(crash)
            if crash.point is None:
                break
            # The retry comes late, when a mere lease would have run out.
            left = records.exclude(digest__in=earlier)
            left.running().update(abandon_at=UtcNow())
            with _listening(signals.refused) as refusals, _listening(signals.completed) as ran:
                answer = self._answer(key)[0]
                calls.run()
            happened = self._effects() - before
            is_blocked = refusals and any(
                record.mode == "reservation" for record in left.indeterminate()
            )
            excess = happened - self._expect
            if excess > 0 or not (is_blocked or (excess == 0 and answer == self._usual)):
                ran_a_step = len(ran) > 1
                fault = (
                    f"After a crash {crash.point}, the retry got {answer} and the operation had "
                    f"{happened} effect(s). {self._likely_fix(crash, excess, answer, ran_a_step)}"
                )
                # Only a retry that runs no step shows that an effect is outside them all.
                if not ran_a_step:
                    raise AssertionError(fault)
                faults.append(fault)
        if faults:
            raise AssertionError(faults[0])
        if moment == 0:
            raise AssertionError(
                "No SQL ran in this thread, so nothing could be crashed. "
                "Make the request with a test client, not through a live server."
            )

    def _answer(self, key: str) -> tuple[object, Any]:
        """How it ended, and what a replay must repeat."""
        try:
            answer = self._send(key)
        except exceptions.Refused as refusal:
            return refusal.code, None
        if not hasattr(answer, "status_code"):
            return _A_RESULT, answer
        return answer.status_code, _STREAMED if answer.streaming else answer.content

    def _check_replay(self) -> None:
        __tracebackhide__ = True
        key, before, calls, expect = str(uuid4()), self._effects(), NewCalls(), self._expect
        with _listening(signals.completed) as completions:
            self._usual, first = self._answer(key)
        if self._usual == _A_RESULT and completions and completions[-1].status:
            raise AssertionError("send(key) must return the response.")
        calls.run()
        for call in calls.remaining():
            if call.failure:
                raise AssertionError(f"The queued call of {call.name} failed: {call.failure}.")
        if (happened := self._effects() - before) != expect:
            raise AssertionError(
                f"The first attempt got {self._usual} and had {happened} effect(s), not {expect}. "
                "send(key) must succeed, and effects() must count one for each success, or else "
                "expect= must say how many."
            )
        calls = NewCalls()
        with _listening(signals.replayed) as replays:
            status, second = self._answer(key)
        calls.run()
        if (happened := self._effects() - before) != expect or not completions:
            cause = (
                "Send exactly the same request, as the same caller, for the same key."
                if completions
                else "No key was stored: put @idempotent on the view, and send the key in the "
                "header that its policy reads. For a function, use @once."
            )
            raise AssertionError(
                f"Sent twice with one key, the operation had {happened} effect(s). {cause}"
            )
        if first is not _STREAMED and (not replays or second != first):
            raise AssertionError(
                f"The retry got {status}, and not the first response again. "
                "send(key) must make the same request for the same key, and authorize_replay or "
                "get_object must still let the caller in."
            )
        # Steps and inner functions complete before it.
        self._event = next((each for each in completions if each.status), completions[-1])

    def _likely_fix(self, crash: Crash, excess: int, answer: object, ran_a_step: bool) -> str:
        mode, database = self._event.mode, self._event.database
        if excess > 0 and crash.call:
            return (
                f"The queued function {crash.call} has an effect that it may repeat. Send the "
                "provider a downstream_key and count what it would keep, or use a reservation."
            )
        others = sorted(crash.databases_written - {database})
        if excess > 0 and mode == "resumable" and ran_a_step:
            return (
                "The effect is in a step that may run again. Make that step a reservation, or "
                "send the provider a downstream_key and count what it would keep."
            )
        if excess > 0 and mode == "resumable":
            return "The effect sits outside any step, so each attempt has it. Move it into a step."
        if excess > 0 and mode == "reservation":
            return "The effect comes before the key is claimed. Move it into the handler."
        if excess > 0 and others:
            return (
                f"The code writes to the database {others[0]!r}, but its receipt covers only "
                f"{database!r}. Write to one database, or use a reservation."
            )
        if excess > 0:
            return (
                "The effect is outside the receipt's transaction, as an e-mail or an HTTP call is. "
                "Move it to a once function, and queue that with later()."
            )
        if answer != self._usual and mode == "resumable":
            return (
                "A retry must reach the same steps. Move any check that the first step's writes "
                "can fail into that step."
            )
        if answer != self._usual:
            return f"send(key) must be able to get {self._usual} for every key: give it more data."
        return (
            "A success was reported for an effect that was lost, as on_commit hooks are in a "
            "crash. Move it to a once function, and queue that with later()."
        )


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
