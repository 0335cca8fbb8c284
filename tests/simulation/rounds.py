"""One seeded round: years in which clients retry the same keys, which expire between them."""

from contextlib import suppress
from datetime import timedelta
from functools import partial

from django.db import OperationalError, connection

from django_idempotency import maintenance
from django_idempotency.models import PastCall, QueuedCall, Reconciliation, Record

from . import events, model, reconciler, supervisor
from .application import FUNCTIONS
from .model import Call, Key
from .queue import settling_ties, watching_the_worker
from .world import ABANDON_AFTER, RETENTION, World

YEARS, KEYS = 4, 60
# Few, so that calls meet.
_KEYS_IN_USE = 3
# Of the keys that write to the database.
_SHARE_THAT_QUEUE = 0.2
_LONGEST_PAUSE = timedelta(hours=1)


def play(seed, checkouts, worker_connections):
    """`checkouts` is the percentage of keys that are resumable."""
    half = (100 - checkouts) / 2
    mix = {"receipt": half, "reservation": half, "resumable": checkouts}
    world = World(seed, worker_connections)
    tables = (each._meta.db_table for each in (Record, Reconciliation, QueuedCall, PastCall))
    _execute(f"TRUNCATE ledger, {', '.join(tables)}")
    for years_left in reversed(range(YEARS)):
        _Year(world, mix).play()
        if world.violation:
            break
        world.now += RETENTION
        # Otherwise next year's claims meet expired records, and race the purge for them.
        if not years_left or world.dice.random() < 0.3:
            _purge(world)
            world.require(not Record.objects.exists(), "The purge left records behind.")
    return world


class _Year:
    def __init__(self, world, mix):
        modes = world.dice.choices(list(mix), list(mix.values()), k=KEYS)
        self._world = world
        self._keys = {f"key-{n}": Key(f"key-{n}", mode) for n, mode in enumerate(modes)}
        self._wanted = list(self._keys.values())
        self._own = list(self._wanted)
        for key in self._own:
            if key.mode != "reservation" and world.dice.random() < _SHARE_THAT_QUEUE:
                [mode] = world.dice.choices(list(mix), list(mix.values()))
                key.sequel = self._keys[f"{key.name}+"] = Key(f"{key.name}+", mode)
        for key in self._keys.values():
            key.has_lookups = world.dice.random() < 0.5
            key.charges_outside = world.dice.random() < 0.25
        world.charges.clear()
        world.events.clear()

    def play(self):
        with watching_the_worker(self._keys), settling_ties():
            self._world.take_turns(self._act, until=lambda: not self._wanted)
            if not self._world.violation:
                self._recover()
                self._drain_queue()
                self._audit()

    def _act(self):
        world, keys = self._world, self._keys
        chances = {
            self._send: 90,
            world.let_time_pass: 5,
            maintenance.run_due: 3,
            partial(supervisor.serve_a_call, world): 10,
            partial(events.queue_some, world): 1.5,
            partial(events.cancel_one, world): 60 if events.any_is_running(world) else 1,
            partial(reconciler.retry_given_up, world, keys): 1,
            partial(reconciler.settle_indeterminate, world, keys): 3,
            partial(reconciler.resume_interrupted, world, keys): 1,
            partial(_purge, world): 1,
        }
        with suppress(OperationalError):  # A job that lost its connection. `_call` lets none out.
            world.dice.choices(list(chances), list(chances.values()))[0]()

    def _send(self):
        world = self._world
        held = [worker.call.key for worker in world.stalled() if worker.call]
        key = world.dice.choice(held if held and world.chance(0.6) else self._wanted[:_KEYS_IN_USE])
        if key.sequel and key.is_stored and world.chance(0.2):
            key = key.sequel  # Directly, while its queued call waits or runs.
        is_taken = key.is_stored or (key.mode == "resumable" and key.has_run)
        self._call(key, amount=99 if is_taken and world.chance(0.1) else 10)
        # A client may send a duplicate after its success, or give up before it.
        if key in self._wanted and world.chance(0.65 if key.is_stored else 0.1):
            self._wanted.remove(key)

    def _call(self, key, amount=10):
        world, call = self._world, Call(self._world, key, amount)
        world.record(f"operations: {key.mode} calls", f"{key.name}, call {call.id}")
        try:
            with call.in_flight():
                result = FUNCTIONS[key.mode](key.name, amount)
        except Exception as error:
            world.record(f"answered: {type(error).__name__}", key.name)
            call.ended_with(error)
        else:
            world.record("answered: ran" if call.has_run else "answered: replayed", result)
            call.succeeded(result)

    def _recover(self):
        """With no more faults, reconciling what is listed must let every key finish."""
        world = self._world
        hauntings = [key.haunted_until for key in self._keys.values() if key.haunted_until]
        world.now = max([world.now, *hauntings]) + ABANDON_AFTER
        for _ in range(3):  # A step, then its operation, then the retry.
            if unfinished := [key for key in self._own if not key.is_stored]:
                reconciler.settle_indeterminate(world, self._keys)
            for key in unfinished:
                self._call(key)

    def _drain_queue(self):
        world = self._world
        for _ in range(6):
            if QueuedCall.objects.exists():
                world.now += _LONGEST_PAUSE
                reconciler.settle_indeterminate(world, self._keys)
                reconciler.retry_given_up(world, self._keys)
                maintenance.run_due()
        world.require(not QueuedCall.objects.exists(), "A queued call never ends.")
        completed = set(
            Record.objects.filter(expires_at__gt=world.now).values_list("key", flat=True)
        )
        for key in (key.sequel for key in self._own if key.sequel):
            world.require(key.name in completed, f"{key.name}: its queued call was dropped")
            key.is_stored = True
            self._call(key)  # It must replay, and so tells the model its result.

    def _audit(self):
        world = self._world
        delivered = {}
        for name, effect, call in sorted(_execute("DELETE FROM ledger RETURNING *")):
            if effect == "event":
                world.require(name not in delivered, f"{name} happened twice")
                delivered[name] = call
            else:
                self._keys[name].effects[effect].append(call)
        events.audit(world, delivered)
        for key in self._keys.values():
            world.record("keys audited", key.name)
            model.audit(world, key)
        kept, due = (
            Record.objects.filter(expires_at__gt=world.now).count(),
            len(self._keys) + len(delivered),
        )
        world.require(kept == due, f"{due} keys have {kept} records to replay.")
        world.require(not Record.objects.filter(completed_at=None), "A record is unresolved.")


def _purge(world):
    world.record("purges")
    world.counts["records purged"] += maintenance.purge_expired(batch_size=25).deleted


def _execute(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.description and cursor.fetchall()
