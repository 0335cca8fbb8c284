"""Bugs to plant, each by replacing one part of the package. The simulation must catch them all."""

import json
from contextlib import ExitStack, suppress
from dataclasses import replace

from django.db import Error, transaction


def _held_by_anyone(owner, length, progress):
    from django_idempotency.models import Record

    digest = owner.operation.digest
    return {
        "held_digest": digest,
        "held_lease": Record.objects.filter(digest=digest).values_list("lease", flat=True).first(),
        "length": f"{length.total_seconds()} seconds",
        "step_names": json.dumps(progress["step_names"]) if "step_names" in progress else None,
        "stalls": None,
        "object_hidden": None,
        "keeps_deadline": json.dumps(progress.get("keeps_deadline", False)),
        "is_out_of_doubt": json.dumps(progress.get("is_out_of_doubt", False)),
    }


def _owned_by_anyone(store, **lookups):
    return store.with_key(**lookups)


def _store_with_late_deadline(attempt):
    from django_idempotency._engine.postgres import PostgresStore

    rules = attempt.operation.rules
    too_patient = replace(rules, resume_within=rules.resume_within * 100)
    attempt.operation = replace(attempt.operation, rules=too_patient)
    return PostgresStore(attempt)


def _free_any(store):
    return bool(store.running().filter(step_names__isnull=True).delete()[0])


def _take_off_the_queue(rows, hold, limits):
    return rows.delete()[0]


def _queue_after_commit(*arguments):
    from django_idempotency._calls.inserting import insert

    transaction.on_commit(lambda: insert(*arguments), robust=True)


def _newest_first(alias, line):
    from django_idempotency.models import QueuedCall

    return QueuedCall.objects.filter(line=line).order_by("-created_at")


def _unless_out_of_time(death):
    if death.cause != "a time limit":
        for record in death.held:
            record.abandon()


def _nothing(*arguments, **options):
    pass


def _yes(*arguments):
    return True


class _QuietCommits(ExitStack):
    def __exit__(self, *error):
        with suppress(*[Error] * (error[0] is None)):
            return super().__exit__(*error)
        return False


BUGS = {
    # A worker that was taken over goes on with its steps.
    "no-fence-on-steps": ("_engine.postgres._renewal", _held_by_anyone),
    # A worker that lost its key writes to its successor's record.
    "no-fence-on-records": ("_engine.store.Store._own", _owned_by_anyone),
    "no-retracing": ("_engine.steps.Steps._require_earlier_steps_called", lambda steps: None),
    "resuming-too-late": ("_engine.backends.store_for", _store_with_late_deadline),
    # mark_no_effect() forgets what an earlier attempt did.
    "vouching-for-others": ("_engine.store.Store.release", _free_any),
    "lost-commit-as-success": ("_engine.modes.ExitStack", _QuietCommits),
    "abandoned-not-listed": ("models.RecordQuerySet.indeterminate", lambda found: found.failed()),
    "steps-not-purged": ("maintenance.finished_steps", lambda operations: operations.none()),
    "call-dropped-when-taken": ("_calls.taking._begin_attempt", _take_off_the_queue),
    "call-queued-after-commit": ("_calls.queueing.insert", _queue_after_commit),
    "call-not-held": ("_calls.taking.keep_holding", _nothing),
    "record-not-held": ("_engine.watching.HeldRecord.keep_running", _nothing),
    # After a death or a time limit, its records go on running.
    "records-outlive-their-process": ("_engine.watching.HeldRecord.abandon", _nothing),
    "time-limit-ends-no-record": ("_worker.runner.account_for", _unless_out_of_time),
    "inner-retry-after-vouches": ("_engine.attempt.Attempt.is_vouched_for_by", _yes),
    "no-believed-too-soon": ("_engine.lookups.Lookup._require_settled", _nothing),
    "key-outside-steps-is-no-doubt": ("_engine.doubts.Doubt.keep", _yes),
    "doubt-never-ends": ("_engine.doubts.Doubt.at_step", lambda doubt: {}),
    "line-out-of-order": ("_calls.lines._in_order", _newest_first),
    "running-call-cancelled": ("_calls.cancelling._may_be_running", _nothing),
}
