"""Random histories, against a model written from the tables in docs/requests.md."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from rest_framework.exceptions import ValidationError
from rest_framework.response import Response

from django_idempotency import maintenance, reconciliation
from django_idempotency._testing.crash import Crash
from django_idempotency.models import Record
from tests.app.models import Entry
from tests.support.api import let_time_pass, refusal, replayed

pytestmark = pytest.mark.slow

RETENTION, ABANDON_AFTER = 24 * 60, 5
keys = st.sampled_from(["a", "b"])
endings = st.sampled_from(["succeed", "succeed", "refuse", "fail", "no effect", "crash"])


@dataclass
class Held:
    amount: int
    state: str
    response: tuple | None = None
    minutes: int = 0

    @property
    def expired(self):
        return self.state == "completed" and self.minutes >= RETENTION

    @property
    def abandoned(self):
        return self.state == "running" and self.minutes >= ABANDON_AFTER


class Keys(RuleBasedStateMachine):
    def __init__(self, mode, atomic_requests, handler, caller, reached):
        super().__init__()
        Record.objects.all().delete()
        Entry.objects.all().delete()
        self.is_receipt = mode == "receipt"
        self.has_transaction = self.is_receipt or atomic_requests
        self.handler, self.caller, self.reached = handler, caller, reached
        self.held, self.effects = {}, 0

    def request(self, key, amount, ending):
        crash = Crash(at=-1)

        def act(request):
            if ending == "no effect":
                request.idempotency.mark_no_effect()
                return Response(status=502)
            entry = Entry.objects.create()
            if ending == "crash":
                crash.point = "after the write"
                Entry.objects.count()
            if ending != "succeed":
                raise ValidationError("no") if ending == "refuse" else KeyError()
            return Response({"id": entry.pk}, status=201)

        self.handler.act = act
        with crash.armed() if ending == "crash" else nullcontext():
            return self.caller.post({"amount": amount}, key=key)

    @rule(key=keys, amount=st.sampled_from([10, 10, 10, 99]), ending=endings)
    def send(self, key, amount, ending):
        held, runs = self.held.get(key), self.handler.runs
        response = self.request(key, amount, ending)
        if held is None or held.expired:
            assert self.handler.runs == runs + 1
            self.reached["expired" if held else "new"] += 1
            self.ran(key, amount, ending, response)
            return
        assert self.handler.runs == runs
        if held.amount != amount:
            expected = (409, "conflict")
        elif held.state == "running" and not held.abandoned:
            expected = (503, "in_progress")
        elif held.state != "completed":
            expected = (503, "indeterminate")
        elif held.response is None:
            expected = (410, "response_gone")
        else:
            assert (response.status_code, response.content) == held.response
            assert replayed(response)
            self.reached["replay"] += 1
            return
        assert refusal(response) == expected
        self.reached[expected[1]] += 1

    def ran(self, key, amount, ending, response):
        self.effects += ending == "succeed" or (ending != "no effect" and not self.has_transaction)
        if self.is_receipt and ending != "succeed":
            return  # The rollback also brings back an expired record that it had replaced.
        if ending == "no effect":
            self.held.pop(key, None)
        elif ending in ("succeed", "refuse"):
            self.held[key] = Held(amount, "completed", (response.status_code, response.content))
        else:
            self.held[key] = Held(amount, "running" if ending == "crash" else "indeterminate")

    @rule(minutes=st.sampled_from([7, RETENTION + 1]))
    def time_passes(self, minutes):
        let_time_pass(minutes=minutes)
        for held in self.held.values():
            held.minutes += minutes

    @rule(key=keys, worker_stopped=st.booleans())
    def release(self, key, worker_stopped):
        held = self.held.get(key)
        error = reconciliation.WorkerMayBeRunning if held and held.abandoned else None
        allowed = held and (held.state == "indeterminate" or (held.abandoned and worker_stopped))
        if self.operate(reconciliation.release, key, allowed, error, worker_stopped=worker_stopped):
            del self.held[key]

    @rule(key=keys)
    def complete(self, key):
        held = self.held.get(key)
        allowed = held and (held.state == "indeterminate" or held.abandoned)
        if self.operate(reconciliation.complete, key, allowed, status=200, body=[]):
            self.held[key] = Held(held.amount, "completed", (200, b"[]"))

    @rule(key=keys)
    def erase(self, key):
        held = self.held.get(key)
        if self.operate(reconciliation.erase_response, key, held and held.state == "completed"):
            held.response = None

    def operate(self, function, key, allowed, error=None, **arguments):
        if key in self.held:
            with nullcontext() if allowed else pytest.raises(error or reconciliation.StateChanged):
                function(Record.objects.get(key=key), note="checked", **arguments)
        self.reached[function.__name__] += bool(allowed)
        return allowed

    @rule()
    def purge(self):
        kept = {key: held for key, held in self.held.items() if not held.expired}
        assert maintenance.purge_expired().deleted == len(self.held) - len(kept)
        self.held = kept

    @invariant()
    def the_database_agrees(self):
        assert Entry.objects.count() == self.effects
        stored = dict(Record.objects.values_list("key", "state"))
        assert stored == {key: held.state for key, held in self.held.items()}

    # Most of what can happen, happens to requests.
    @rule(key=keys, ending=endings, retries=st.integers(1, 2))
    def send_and_retry(self, key, ending, retries):
        self.send(key, 10, ending)
        for _ in range(retries):
            self.send(key, 10, "succeed")

    @rule(key=keys, ending=st.sampled_from(["fail", "crash"]), happened=st.booleans())
    def fail_and_reconcile(self, key, ending, happened):
        self.send_and_retry(key, ending, retries=1)
        self.time_passes(ABANDON_AFTER + 2)
        if happened:
            self.complete(key)
        else:
            self.release(key, worker_stopped=True)

    @rule(key=keys)
    def erase_and_retry(self, key):
        self.erase(key)
        self.send(key, 10, "succeed")


def test_any_history_agrees_with_the_model(mode, atomic_requests, serve, alice):
    handler, reached = serve(), Counter()
    run_state_machine_as_test(
        lambda: Keys(mode, atomic_requests, handler, alice, reached),
        settings=settings(
            max_examples=15, stateful_step_count=30, derandomize=True, deadline=None, database=None
        ),
    )
    expected = {"new", "expired", "replay", "conflict", "response_gone", "erase_response"}
    if mode == "reservation":
        expected |= {"in_progress", "indeterminate", "release", "complete"}
    assert set(+reached) == expected
