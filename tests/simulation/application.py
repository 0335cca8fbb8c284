"""A function in each mode, and a provider that forgives as little as the guarantee allows."""

from contextlib import suppress

from django.db import Error, connection

from django_idempotency import current, exceptions, once, reconciliation

from .model import Failure
from .world import ABANDON_AFTER, GIVE_UP_AFTER, RESUME_WITHIN, RETENTION, SETTLES_WITHIN


def _protected(mode):
    return once(
        mode,
        mode=mode,
        key=lambda name, amount, queued_by=None: name,
        fingerprint=lambda name, amount, queued_by=None: amount,
        abandon_after=ABANDON_AFTER,
        resume_within=RESUME_WITHIN,
        give_up_after=GIVE_UP_AFTER,
        retention=RETENTION,
    )


@_protected("receipt")
def transfer(name, amount, queued_by=None):
    with connection.world.worker.call.running(queued_by) as call:
        return call.returning({"transfer": _write(call, "transfer")})


@_protected("reservation")
def payout(name, amount, queued_by=None):
    with connection.world.worker.call.running(queued_by) as call:
        if call.world.chance(0.1):
            with suppress(Error):
                current().note(call=call.id)
        reference = _send(call, "payout")
        if call.world.chance(0.03):
            call.world.record("fault: a call inside a reservation says not now")
            report_payout(name)
        return call.returning({"payout": reference})


@once("report", key=str, mode="receipt")
def report_payout(name):
    raise exceptions.RetryAfter(ABANDON_AFTER)


@_protected("resumable")
def checkout(name, amount, queued_by=None):
    with connection.world.worker.call.running(queued_by) as call:
        is_renamed = call.key.has_order and call.world.chance(0.05)  # As by a careless deploy.
        first = "renamed" if is_renamed else "order"
        order = _step(call, first, "receipt", lambda: _write(call, "order"))
        call.key.has_order = True
        return fulfil(call, order)


FUNCTIONS = {"receipt": transfer, "reservation": payout, "resumable": checkout}


def fulfil(call, order):
    if call.key.charges_outside:
        charge = _charge_outside(call)
    else:
        charge = _step(call, "charge", "resumable", lambda: _charge(call), _find_charge)
    mail = _step(call, "mail", "reservation", lambda: _send(call, "mail"), _find_mail)
    _may_fail(call)
    return call.returning({"order": order, "charge": charge, "mail": mail, "finished by": call.id})


def _step(call, name, mode, function, find=None):
    was_superseded = call.is_superseded

    def run():
        call.require(not was_superseded, f"it began the step {name} after it was taken over")
        call.world.record("steps that ran", name)
        return function()

    call.world.record(f"operations: {mode} steps", name)
    options = {}
    if find and call.key.has_lookups:
        options = {"lookup": lambda: _look_up(call, find), "settles_within": SETTLES_WITHIN}
    try:
        return current().step(name, run, mode=mode, **options)
    except (Failure, exceptions.Unavailable):
        if not call.world.chance(0.4):
            raise
    return _step(call, name, mode, function, find)


def _look_up(call, find):
    call.world.moment("before the provider is asked")
    _may_fail(call)
    reference = find(call)
    call.world.record("lookups: happened" if reference else "lookups: did not happen")
    call.world.moment("after the provider is asked")
    return reconciliation.Happened(reference) if reference else reconciliation.DidNotHappen()


def _find_mail(call):
    sent = call.key.effects["mail"]
    return sent[0] if sent and call.world.now >= call.key.mail_appears_at else None


def _find_charge(call):
    charge, since = call.world.charges.get(current().downstream_key(), (None, call.world.now))
    return charge if call.world.now < since + RESUME_WITHIN else None


def _write(call, effect):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO ledger VALUES (%s, %s, %s)", [call.key.name, effect, call.id])
    if call.key.sequel:
        _queue(call, call.key.sequel)
    _may_fail(call)
    return call.id


def _queue(call, key):
    """The call names its maker, so the audit can tell one that should have rolled back."""
    function, world = FUNCTIONS[key.mode], call.world
    for _ in range(2 if world.chance(0.1) else 1):
        world.record("calls queued", key.name)
        key.first_queued = key.first_queued or world.now
        if world.chance(0.2):
            function.after(ABANDON_AFTER, key.name, 10, call.id)
        else:
            function.later(key.name, 10, call.id)


def _send(call, effect):
    """The provider does it as often as it is asked."""

    def send():
        call.key.effects[effect].append(call.id)
        call.key.mail_appears_at = call.world.now
        if effect == "mail" and call.world.chance(0.2):
            call.world.record("fault: the provider commits after our time-out")
            call.key.mail_appears_at += SETTLES_WITHIN * 0.9
            raise Failure
        return call.id

    return _ask_provider(call, effect, send)


def _charge_once(call, key):
    """The provider knows a downstream key for `resume_within`, and not a moment longer."""
    charges = call.world.charges
    is_forgotten = key in charges and call.began >= charges[key][1] + RESUME_WITHIN
    # Before an operator lets such code run again, they make sure that the provider will drop it.
    if key not in charges or (
        is_forgotten and not (call.key.charges_outside and call.key.was_released)
    ):
        charges[key] = call.id, call.world.now
        call.key.effects["charge"].append(call.id)
    return charges[key][0]


def _charge_outside(call):
    key = current().downstream_key("charge")
    call.world.moment("before the provider acts")
    reference = _charge_once(call, key)
    call.world.moment("after the provider acts")
    return reference


def _charge(call):
    try:
        return _ask_provider(call, "charge", lambda: _charge_once(call, current().downstream_key()))
    except Failure:
        if call.world.chance(0.4):  # Its outage lasts.
            call.world.let_time_pass(RESUME_WITHIN)
        raise


def _ask_provider(call, effect, act):
    call.world.moment("before the provider acts")
    is_struggling = call.key.effects[effect]  # It did not answer the last time, either.
    if call.is_revoked or call.world.chance(0.5 if is_struggling else 0.05):
        if call.world.chance(0.5):
            call.world.record("fault: the provider says not now")
            raise exceptions.RetryAfter(ABANDON_AFTER)
        call.world.record("fault: the provider declines")
        current().mark_no_effect()
        raise Failure
    _may_fail(call)
    reference = act()
    call.world.moment("after the provider acts")
    _may_fail(call)
    return reference


def _may_fail(call):
    if call.world.chance(0.04):
        call.world.record("fault: the application raises")
        raise Failure
