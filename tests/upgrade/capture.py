"""Runs in a release's process, and has that release store a record in each state."""

import multiprocessing
import os
import signal
from contextlib import suppress
from datetime import timedelta
from uuid import uuid4

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, transaction
from django.utils import timezone
from rest_framework.exceptions import ValidationError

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
    def encrypted_or_not(*arguments):
        return each(*arguments) + each(*arguments, encrypted=True)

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
    "order_failed": {"fault": fail, "place": "order"},
    "charge_failed": {"fault": fail, "place": "charge"},
    "charge_running": {"fault": die, "place": "charge"},
    "charge_killed": {"fault": die, "place": "charge", "hours": 1},
    "overdue": {"fault": fail, "place": "charge", "hours": 24},
    "mail_failed": {"fault": fail, "place": "mail"},
    "mail_reconciled": {"fault": fail, "place": "mail", "then": complete_mail},
    "end_failed": {"fault": fail},
}


def play(case, models, fault=None, place="handler", then=None, hours=0):
    case.key, attempt = str(uuid4()), project.Attempt(place, fault)
    if fault in (die, commit_and_die):
        connection.close()  # A child must not share its parent's connection.
        worker = multiprocessing.get_context("fork").Process(
            None, project.send, args=(case, attempt)
        )
        worker.start()
        worker.join()
        assert worker.exitcode == -signal.SIGKILL
        attempt.downstream_key = _last_words.get()
    else:
        with suppress(TimeoutError):
            project.send(case, attempt)
    assert attempt.downstream_key, (case, attempt)
    case.answer, case.downstream_key = attempt.answer, attempt.downstream_key
    if then:
        then(project.record_of(models["record"].objects.earliest("created_at").command_id))
    if case.state in ("hook_failed", "reconciled", "late_result"):
        case.replay = project.send(case).answer
    moment = timezone.now() + timedelta(hours=hours)
    for table, model in models.items():
        rows = model.objects.order_by("created_at")
        case.rows[table] = [cases.as_row(row, moment) for row in rows]
        rows.delete()


def capture(release):
    call_command("migrate", verbosity=0)
    project.create_alice()
    played = since_1_0() + (since_1_1() if project.FUNCTIONS else [])
    for case in played:
        with project.keys_for(case):
            play(case, tables.raw_models(), **RECIPES[case.state])
    cases.write(release, played)
