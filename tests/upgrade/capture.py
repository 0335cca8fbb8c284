"""Runs in a release's process, and has that release store a record in each state."""

import multiprocessing
import os
import signal
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from uuid import uuid4

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, transaction
from django.utils import timezone
from rest_framework.exceptions import ValidationError

import django_idempotency
from django_idempotency import reconciliation
from django_idempotency.models import Reservation

from . import cases, project, tables
from .cases import Case

OPERATOR = {"note": "Ticket 12", "by": "olga"}
_last_words = multiprocessing.SimpleQueue()


def each(targets, states="completed", requests="plain", **options):
    return [
        Case(target, state, request, **options)
        for target in targets.split()
        for state in states.split()
        for request in requests.split()
    ]


def encrypted_or_not(*arguments, **options):
    return each(*arguments, **options) + each(*arguments, **options, encrypted=True)


def since_1_0():
    return [
        *each("receipt", "completed erased hook_failed stranded"),
        *each("reservation", "completed client_error expired erased running abandoned"),
        *each("reservation", "indeterminate reconciled released late_result"),
        *each("liqi ietf stripe mucanda webhook"),
        *each("mucanda", "expired"),
        *each("webhook", "erased"),
        *each("guest shared combined own-scope own-fingerprint"),
        *each("per-user", "completed indeterminate"),
        *each("receipt", requests="json query form upload bytes no_body secret upper_case_key"),
        *each("reservation", "completed indeterminate", "repeated_key"),
        *each("ietf", requests="quoted_key"),
        *each("mucanda", requests="repeated_scope"),
        *each("stripe", "completed indeterminate", "stripe_account"),
        *each("reservation per-user", "indeterminate released", "secret"),
    ]


def since_1_1():
    return [
        *each("form"),
        *each("not-stored", "not_stored"),
        *each("receipt", "user_erased"),
        *each("receipt", encrypted=True),
        *each("reservation", "completed indeterminate reconciled erased", encrypted=True),
        *encrypted_or_not("once-receipt"),
        *each("once-receipt", "hook_failed expired stranded"),
        *encrypted_or_not("once-reservation", "completed indeterminate"),
        *each("once-reservation", "running abandoned reconciled released erased"),
        *encrypted_or_not(
            "resumable once-resumable", "completed charge_failed mail_failed overdue"
        ),
        *each("resumable", "order_failed charge_running end_failed mail_reconciled"),
        *each("resumable", "charge_killed", "secret"),
        *each("resumable", "expired user_erased"),
        *each("once-resumable", "erased"),
    ]


def since_2_0():
    return [
        *encrypted_or_not("page"),
        *each("page", requests="nonce"),
        *each("webhook-tuple"),
        *each("reservation once-reservation", "late_success"),
        *each("receipt", requests="secret", encrypted=True),
        *encrypted_or_not("once-typed-receipt"),
        *each("once-typed-reservation", "indeterminate"),
        *each("typed-resumable once-typed-resumable", "completed charge_failed mail_failed"),
        *each("typed-resumable", "charge_failed", "secret"),
        *each("typed-resumable", "charge_failed", encrypted=True),
    ]


def queued_since_2_0():
    every_mode = "once-typed-receipt once-typed-reservation once-typed-resumable"
    return [
        *encrypted_or_not(every_mode, "waiting", queued=True),
        *each(every_mode, "delayed from_view failing given_up retried duplicate", queued=True),
        *each("once-typed-own-fingerprint", "waiting", queued=True),
        *each("once-typed-receipt", "discarded", queued=True),
        *encrypted_or_not("once-typed-reservation", "indeterminate", queued=True),
        *encrypted_or_not("once-typed-resumable", "charge_failed", queued=True),
        *each("once-typed-resumable", "charge_killed mail_failed", queued=True),
    ]


def fail(attempt):
    raise TimeoutError


def decline(attempt):
    raise ValidationError("Not enough money.")


def fail_after_commit(attempt):
    transaction.on_commit(lambda: fail(attempt))


def die(attempt):
    _last_words.put(attempt.downstream_key)
    os.kill(os.getpid(), signal.SIGKILL)


def commit_and_die(attempt):
    tables.sql("COMMIT")
    die(attempt)


def be_overtaken(attempt):
    Reservation.objects.update(abandon_at=timezone.now() - timedelta(seconds=1))
    complete(Reservation.objects.get())


def be_released(attempt):
    Reservation.objects.update(abandon_at=timezone.now() - timedelta(seconds=1))
    reconciliation.release(Reservation.objects.get(), worker_stopped=True, **OPERATOR)


def fail_harmlessly(attempt):
    """A reservation that only raised would be indeterminate, and not tried again."""
    if not attempt.steps_run:
        django_idempotency.current().mark_no_effect()
    fail(attempt)


def give_up(attempt):
    with suppress(TimeoutError):
        fail_harmlessly(attempt)
    raise django_idempotency.exceptions.GiveUp


def complete(record):
    given = {"status": 201, "body": {"payee": "João"}} if record.method else {"result": {"id": 0}}
    reconciliation.complete(record, **given, **OPERATOR)


def complete_mail(operation):
    reconciliation.complete(operation.steps.last(), result=project.result_of("mail"), **OPERATOR)


def release(record):
    reconciliation.release(record, **OPERATOR)


def erase(record):
    reconciliation.erase_response(record, **OPERATOR)


def erase_user(record):
    reconciliation.erase_user(User.objects.get(), **OPERATOR)


def queue(case):
    project.FUNCTIONS[case.target].later(case.key, **project.ARGUMENTS)


def queue_for_tomorrow(case):
    project.FUNCTIONS[case.target].after(timedelta(days=1), case.key, **project.ARGUMENTS)


def queue_from_view(case):
    case.answer = project.send(replace(case, target=f"queue-{case.target}")).answer


def call_and_queue(case):
    case.answer = project.send(case).answer
    queue(case)


def retry(call):
    reconciliation.retry(call, **OPERATOR)


def discard(call):
    reconciliation.discard(call, **OPERATOR)


# What goes wrong and where, what an operator then does, and how long before the capture.
RECIPES = {
    "completed": {},
    "not_stored": {},
    "client_error": {"fault": decline},
    "hook_failed": {"fault": fail_after_commit},
    "expired": {"hours": 24 * 365},
    "erased": {"then": erase},
    "user_erased": {"then": erase_user},
    "running": {"fault": die},
    "abandoned": {"fault": die, "hours": 1},
    "stranded": {"fault": commit_and_die, "hours": 1},
    "indeterminate": {"fault": fail},
    "reconciled": {"fault": fail, "then": complete},
    "released": {"fault": fail, "then": release},
    "late_result": {"fault": be_overtaken},
    "late_success": {"fault": be_released},
    "order_failed": {"fault": fail, "place": "order"},
    "charge_failed": {"fault": fail, "place": "charge"},
    "charge_running": {"fault": die, "place": "charge"},
    "charge_killed": {"fault": die, "place": "charge", "hours": 1},
    "overdue": {"fault": fail, "place": "charge", "hours": 24},
    "mail_failed": {"fault": fail, "place": "mail"},
    "mail_reconciled": {"fault": fail, "place": "mail", "then": complete_mail},
    "end_failed": {"fault": fail},
}


# After eight tries a call pauses for ten minutes, so it does not fall due during the tests.
CALL_RECIPES = {
    "waiting": {},
    "delayed": {"begin": queue_for_tomorrow},
    "from_view": {"begin": queue_from_view},
    "duplicate": {"begin": call_and_queue},
    "failing": {"fault": fail_harmlessly, "tries": 8},
    "given_up": {"fault": give_up, "tries": 1},
    "retried": {"fault": give_up, "tries": 1, "then": retry},
    "discarded": {"fault": give_up, "tries": 1, "then": discard},
    "indeterminate": {"fault": fail, "tries": 8},
    "charge_failed": {"fault": fail, "place": "charge", "tries": 8},
    "charge_killed": {"fault": die, "place": "charge", "tries": 1, "hours": 1},
    "mail_failed": {"fault": fail, "place": "mail", "tries": 8},
}


def run_until_killed(function, *arguments):
    """Gives the downstream key that the handler had."""
    connection.close()  # A child must not share its parent's connection.
    worker = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    worker.start()
    worker.join()
    assert worker.exitcode == -signal.SIGKILL
    return _last_words.get()


def play(case, models, fault=None, place="handler", then=None, hours=0):
    case.key, attempt = str(uuid4()), project.Attempt(place, fault)
    if fault in (die, commit_and_die):
        attempt.downstream_key = run_until_killed(project.send, case, attempt)
    else:
        with suppress(TimeoutError):
            project.send(case, attempt)
    assert attempt.downstream_key, (case, attempt)
    case.answer, case.downstream_key = attempt.answer, attempt.downstream_key
    case.step_keys = attempt.step_keys
    if then:
        then(project.record_of(models["record"].objects.earliest("created_at").command_id))
    if case.state in ("hook_failed", "reconciled", "late_result"):
        case.replay = project.send(case).answer
    take_rows(case, models, hours)


def play_call(case, models, begin=queue, fault=None, place="handler", tries=0, then=None, hours=0):
    # The releases before 2.0 import this module too, and have neither name.
    from django_idempotency.models import QueuedCall
    from django_idempotency.testing import advance

    case.key = str(uuid4())
    begin(case)
    for _ in range(tries):
        pause = QueuedCall.objects.get().due_at - timezone.now()
        advance(max(pause, timedelta(0)) + timedelta(seconds=1))
        planned = {case.key: project.Attempt(place, fault)}
        if fault is die:
            run_until_killed(project.run_due, planned)
        else:
            project.run_due(planned)
    assert QueuedCall.objects.get().attempts == tries, case
    if then:
        then(QueuedCall.objects.get())
    take_rows(case, models, hours)

    # The call may not have run yet, so a direct one shows which keys the release would give it.
    direct = project.send(case)
    case.downstream_key = direct.downstream_key
    case.step_keys = direct.step_keys
    models["record"].objects.all().delete()


def take_rows(case, models, hours):
    moment = timezone.now() + timedelta(hours=hours)
    for table, model in models.items():
        rows = model.objects.order_by("created_at")
        case.rows[table] = [cases.as_row(row, moment) for row in rows]
        rows.delete()


def capture(release):
    call_command("migrate", verbosity=0)
    project.create_alice()
    played = since_1_0() + (since_1_1() if project.FUNCTIONS else [])
    if project.HAS_QUEUE:
        played += since_2_0() + queued_since_2_0()
    for case in played:
        with project.keys_for(case):
            if case.queued:
                play_call(case, tables.raw_models(), **CALL_RECIPES[case.state])
            else:
                play(case, tables.raw_models(), **RECIPES[case.state])
    cases.write(release, played)
