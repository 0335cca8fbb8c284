"""What the guarantee allows, judged from outside: by calls, their answers and their effects."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from django_idempotency import exceptions

from .world import ABANDON_AFTER, World

EFFECTS = {
    "receipt": ["transfer"],
    "reservation": ["payout"],
    "resumable": ["order", "charge", "mail"],
}


class Failure(Exception):
    """The application's own, such as a provider's time-out."""


@dataclass(eq=False)
class Key:
    name: str
    mode: str
    # For each effect, the calls that had it. A result names the call, so it can be traced.
    effects: dict = field(default_factory=lambda: defaultdict(list))
    calls: list = field(default_factory=list)
    # The key that this one's first write queues a call of.
    sequel: "Key | None" = None
    # The makers of the queued calls that ran for this key, and when one was first queued.
    ran_for: set = field(default_factory=set)
    first_queued: datetime | None = None
    result: dict | None = None
    is_stored: bool = False
    has_run: bool = False
    has_order: bool = False
    has_lookups: bool = False
    # It charges outside its steps.
    charges_outside: bool = False
    was_released: bool = False
    # The provider shows its mail only from then on.
    mail_appears_at: datetime | None = None
    was_troubled: bool = False
    # A call that was cut off may seem to be running until then.
    haunted_until: datetime | None = None
    # How many calls never reported back, or did so late. Each may double the next one's lease.
    silences: int = 0


@dataclass(eq=False)
class Call:
    world: World
    key: Key
    amount: int = 10
    result: dict | None = None
    has_run: bool = False
    is_running: bool = False
    is_disturbed: bool = False
    is_superseded: bool = False
    # The provider has been told to turn it down.
    is_revoked: bool = False
    # A supervisor has renewed its holds whenever time has passed.
    is_held: bool = False
    # A supervisor has ended its records, after its death.
    is_known_dead: bool = False

    def __post_init__(self):
        self.id, self.began = len(self.world.trace), self.world.now
        self.is_due_replay = self.key.is_stored
        self.has_company = bool(self.key.calls)
        self.predecessors = [call for call in self.key.calls if call.has_run]

    def require(self, holds, otherwise):
        self.world.require(holds, f"{self.key.name}, call {self.id}: {otherwise}")

    @contextmanager
    def in_flight(self):
        key, worker = self.key, self.world.worker
        for other in key.calls:
            other.has_company = key.was_troubled = True
        key.calls.append(self)
        worker.call = self
        try:
            yield
        except BaseException:
            key.was_troubled = True
            raise
        finally:
            key.calls.remove(self)
            worker.call = None
            if self.is_disturbed or (worker.is_killed and not self.is_known_dead):
                doublings = key.silences + len(key.calls) if key.mode == "resumable" else 0
                lease = min(ABANDON_AFTER * 2 ** min(doublings, 12), timedelta(days=1))
                key.was_troubled, key.haunted_until = True, self.world.now + lease
            is_late = self.world.now >= self.began + ABANDON_AFTER
            key.silences += self.is_disturbed or worker.is_killed or is_late

    @contextmanager
    def running(self, queued_by=None):
        """Around the protected code."""
        self.require(not self.is_due_replay, "it ran, though a result was stored")
        self.require(self.amount == 10, "it ran with other arguments")
        if self.key.mode == "resumable":
            self._take_over()
        self.has_run = self.is_running = self.key.has_run = True
        if queued_by is not None:
            self.key.ran_for.add(queued_by)
        try:
            yield self
        finally:
            self.is_running = False

    def returning(self, result):
        self.result = result
        return result

    def succeeded(self, result):
        key = self.key
        self.require(self.amount == 10, "other arguments got the result")
        self.require(not self.is_superseded, "it succeeded after it was taken over")
        self.require(key.result in (None, result), f"it got {result}, and another {key.result}")
        key.result = result
        # Only a reservation gives a result that it could not store, or no longer may.
        if key.mode != "reservation" or not (self.has_run and key.was_troubled):
            key.is_stored = True

    def ended_with(self, error):
        self.require(self._explains(error), f"nothing explains {error!r}")

    def _take_over(self):
        if self.key.has_run:
            self.world.record("takeovers")
        for earlier in self.predecessors:
            is_in_time = earlier.is_held or self.world.now < earlier.began + ABANDON_AFTER
            has_lease = earlier.is_running and is_in_time
            self.require(not has_lease, "it took over from a live attempt")
            if earlier.is_running and not earlier.is_superseded:
                self.world.record("takeovers from a worker that then woke")
                earlier.is_superseded = True

    def _explains(self, error):
        key = self.key
        if isinstance(error, exceptions.Unavailable):
            return self.is_disturbed
        if self.amount != 10:
            return isinstance(error, exceptions.Conflict)
        if self.is_due_replay:
            return False
        if isinstance(error, exceptions.InProgress):
            return self.has_company or (key.haunted_until and self.began < key.haunted_until)
        if isinstance(error, exceptions.Indeterminate):
            return key.mode != "receipt" and key.was_troubled
        # One that was taken over is refused instead, unless it cannot reach the database.
        is_its_own = isinstance(error, Failure | exceptions.RetryAfter)
        return is_its_own and (self.is_disturbed or not self.is_superseded)


def audit(world, key):
    """Once all is calm: each effect happened once, and is the one that the callers were told of."""
    world.require(key.is_stored, f"{key.name} is blocked, and no reconciler is shown it")
    for name in EFFECTS[key.mode]:
        happened, told = key.effects[name], (key.result or {}).get(name)
        world.require(len(happened) < 2, f"{key.name}: its {name} happened twice, in {happened}")
        world.require(happened == [told], f"{key.name}: its {name} {told} was reported, but lost")
    if key.sequel:
        committed = set(key.effects[EFFECTS[key.mode][0]])
        world.require(key.sequel.ran_for <= committed, f"{key.name}: a call that rolled back ran")
