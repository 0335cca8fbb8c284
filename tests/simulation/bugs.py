"""Bugs to plant, each by replacing one part of the package. The simulation must catch them all."""


def _renew_unfenced(lease, length, beginning=None):
    from django_idempotency.models import UtcNow

    if beginning and beginning not in lease.step_names:
        lease.step_names.append(beginning)
    lease.store.running().update(abandon_at=UtcNow() + length, step_names=lease.step_names)
    return True


def _claim_with_late_deadline(claim, **fields):
    if fields.get("resume_within"):
        fields["resume_within"] *= 100
    return claim._make({**claim._asdict(), **fields}.values())


def _free_any(store):
    return bool(store.running().filter(step_names__isnull=True).delete()[0])


def _commit_quietly(block):
    from django.db import Error

    if block.is_open:
        block.is_open = False
        try:
            block._atomic.__exit__(None, None, None)
        except Error:
            return


BUGS = {
    # A worker that was taken over goes on with its steps.
    "no-fence-on-steps": ("_db.steps.Lease.renew", _renew_unfenced),
    # A worker that lost its key writes to its successor's record.
    "no-fence-on-records": ("_db.store.Store._own", lambda store: store._with_key()),
    "no-retracing": ("_core.steps.Steps.require_retraced", lambda steps: None),
    "resuming-too-late": ("_db.rows.Claim._replace", _claim_with_late_deadline),
    # mark_no_effect() forgets what an earlier attempt did.
    "vouching-for-others": ("_db.store.Store.free_key", _free_any),
    "lost-commit-as-success": ("_db.transactions.Block.commit", _commit_quietly),
    "abandoned-not-listed": ("models.RecordQuerySet.indeterminate", lambda found: found.failed()),
    "steps-not-purged": ("maintenance.finished_steps", lambda operations: ()),
}
