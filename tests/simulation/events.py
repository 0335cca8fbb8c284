"""Calls that must keep their line's order, and that a client may cancel."""

from dataclasses import dataclass
from itertools import combinations

from django.db import connection, transaction

from django_idempotency import exceptions, once

from .model import Failure
from .world import ABANDON_AFTER, GIVE_UP_AFTER, RETENTION


@dataclass(eq=False)
class Event:
    """Its times are places in the world's history."""

    name: str
    line: str
    queued_at: int
    committed_at: int | None = None
    first_ran_at: int | None = None
    running_on: object = None
    is_cancelled: bool = False
    # How many calls of `cancel` have not given their answer.
    open_cancels: int = 0


@once(
    "event",
    key=lambda name, line: name,
    serial_by=lambda name, line: line,
    mode="receipt",
    abandon_after=ABANDON_AFTER,
    give_up_after=GIVE_UP_AFTER,
    retention=RETENTION,
)
def deliver(name, line):
    world = connection.world
    event = world.events[name]
    world.require(not event.is_cancelled, f"{name} ran after it was cancelled")
    for other in world.events.values():
        is_beside = other.running_on and not other.running_on.is_killed
        world.require(not (is_beside and other.line == line), f"{name} ran beside {other.name}")
    now = len(world.trace)
    event.first_ran_at = event.first_ran_at or now
    worker = event.running_on = world.worker
    world.record("events run", name)
    try:
        with connection.cursor() as cursor:
            cursor.execute("INSERT INTO ledger VALUES (%s, 'event', %s)", [name, now])
    finally:
        if event.running_on is worker:
            event.running_on = None
    if world.chance(0.15):
        raise world.dice.choice([Failure(), exceptions.RetryAfter(ABANDON_AFTER)])


def queue_some(world):
    events = []
    with transaction.atomic():
        for _ in range(world.dice.choice([1, 1, 2, 3])):
            world.record("events queued")
            now = len(world.trace)
            event = world.events[f"event-{now}"] = Event(
                f"event-{now}", world.dice.choice("ab"), now
            )
            deliver.later(event.name, event.line)
            events.append(event)
    world.record("events committed")
    for event in events:
        event.committed_at = len(world.trace)


def any_is_running(world):
    return any(event.running_on for event in world.events.values())


def cancel_one(world):
    if not world.events:
        return
    running = [event for event in world.events.values() if event.running_on]
    event = world.dice.choice(running or list(world.events.values())[-4:])
    event.open_cancels += 1
    is_cancelled = deliver.cancel(event.name, event.line)
    world.record("events cancelled" if is_cancelled else "events not cancelled", event.name)
    event.is_cancelled |= is_cancelled
    event.open_cancels -= 1


def audit(world, delivered):
    """`delivered` has the time of each event's run that committed."""
    for event in world.events.values():
        if event.is_cancelled:
            world.require(event.name not in delivered, f"{event.name} was cancelled, and ran")
        elif event.committed_at and not event.open_cancels:
            world.require(event.name in delivered, f"{event.name} was lost")
    ran = [event for event in world.events.values() if event.name in delivered]
    for first, second in combinations(ran, 2):
        if first.line == second.line and first.committed_at:
            is_together = first.committed_at == second.committed_at
            must_precede = is_together or first.committed_at < second.queued_at
            is_in_order = delivered[first.name] < second.first_ran_at
            world.require(is_in_order or not must_precede, f"{second.name} overtook {first.name}")
