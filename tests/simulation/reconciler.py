"""An honest operator, who sees only what the package lists, and may stall or die like anyone."""

from contextlib import suppress

from django.db import OperationalError

from django_idempotency import exceptions, reconciliation
from django_idempotency.models import QueuedCall, Reservation

from .application import fulfil
from .model import Call, Failure
from .world import GIVE_UP_AFTER

_NOTE = "By the simulation."
_SETBACKS = (
    reconciliation.StateChanged,
    reconciliation.WorkerMayBeRunning,
    exceptions.Retryable,
    exceptions.Indeterminate,
    Failure,
    OperationalError,
)


def settle_indeterminate(world, keys):
    _each(world, keys, Reservation.objects.indeterminate(), _settle)


def resume_interrupted(world, keys):
    _each(world, keys, Reservation.objects.interrupted(), _resume)


def retry_given_up(world, keys):
    for queued in QueuedCall.objects.given_up().order_by("created_at"):
        first_queued = keys[queued.key].first_queued if queued.key in keys else queued.created_at
        is_due = world.now >= first_queued + GIVE_UP_AFTER
        world.require(is_due, f"{queued.key} was given up before its time")
        with suppress(reconciliation.StateChanged):
            reconciliation.retry(queued, note=_NOTE)
            world.record("reconciler: calls retried", queued.key)


def _each(world, keys, records, reconcile):
    for record in records.order_by("-created_at")[: None if world.is_calm else 3]:
        call = Call(world, keys[record.key.partition("/")[0]])
        world.record("reconciler: records read", record.key)
        try:
            with call.in_flight():
                world.record(f"reconciler: {reconcile(call, record)}", record.key)
        except _SETBACKS as setback:
            world.record(f"reconciler: {type(setback).__name__}", record.key)


def _settle(call, record):
    call.require(call.key.mode != "receipt", "a receipt needs a person")
    if record.resume_within:
        may_be_in_doubt = call.key.charges_outside or call.key.was_released or not record.step_names
        is_too_old = record.state == "running"
        call.require(may_be_in_doubt or not is_too_old, "it needs a person, with nothing in doubt")
        call.key.was_released = True
        reconciliation.release(record, note=_NOTE)
        return "operations released"
    effect = record.step_name or "payout"
    if happened := call.key.effects[effect]:
        result = happened[0] if record.step_name else {effect: happened[0]}
        reconciliation.complete(record, result=result, note=_NOTE)
        return "completed"
    # Unless the workers are made harmless, it is for the package to notice one that is not.
    if worker_stopped := effect == "charge" or not call.world.chance(0.5):
        for other in call.key.calls:
            other.is_revoked = True
    reconciliation.release(record, worker_stopped=worker_stopped, note=_NOTE)
    return "released"


def _resume(call, record):
    def finish(finished):
        with call.running():
            return fulfil(call, finished["order"])

    reconciliation.resume(record, finish, reached=(record.step_names or [])[:1], note=_NOTE)
    call.succeeded(call.result)
    return "resumed"
