"""Format 3's columns. The renamed ones shut out a process of version 2.0."""

from django.db import migrations, models
from django.utils import timezone

from ..models import SparseIndex, SparseUniqueIndex
from . import Repeatable, choices

_WAITS = choices("duplicate", "person", "retry_after", "turn")
_OF_RECORDS: dict[str, models.Field] = {
    "keeps_deadline": models.BooleanField(null=True),
    "settles_within": models.DurationField(null=True),
    "waits_until": models.DateTimeField(null=True),
    "failed_at": models.DateTimeField(null=True),
}
_OF_CALLS: dict[str, models.Field] = {
    "queue": models.CharField(db_default="", max_length=200),
    "tried_at": models.DateTimeField(null=True),
    "report_by": models.DateTimeField(null=True),
    "has_lost_attempt": models.BooleanField(db_default=False),
    "failed_at": models.DateTimeField(null=True),
    "failure_details": models.TextField(null=True),
    "retrying_since": models.DateTimeField(null=True),
    "give_up_at": models.DateTimeField(null=True),
    "line": models.UUIDField(null=True),
    "turn": models.UUIDField(null=True),
    "waiting_for": models.CharField(choices=_WAITS, db_default="", max_length=11),
}
_INDEXES_OF_CALLS = [
    models.Index(fields=["queue", "name", "due_at"], name="idempotency_call_lane"),
    models.Index(fields=["name", "failing_since", "due_at"], name="idempotency_call_phase"),
    SparseIndex(fields=["report_by"], name="idempotency_call_running"),
    SparseIndex(fields=["line", "created_at", "id"], name="idempotency_call_line"),
    SparseIndex(fields=["line", "due_at"], name="idempotency_call_line_due"),
    SparseUniqueIndex(fields=["turn"], name="idempotency_call_turn"),
]
_PAST_CALL = migrations.CreateModel(
    "PastCall",
    [
        ("id", models.UUIDField(primary_key=True, serialize=False)),
        ("name", models.CharField(max_length=200)),
        ("digest", models.UUIDField()),
        ("parent_id", models.UUIDField()),
        ("schema_name", models.TextField(blank=True)),
        ("was_discarded", models.BooleanField()),
        ("created_at", models.DateTimeField(default=timezone.now)),
        ("expires_at", models.DateTimeField(null=True)),
    ],
    {"default_permissions": ()},
)
_INDEXES_OF_PAST_CALLS = [
    models.Index(fields=["parent_id"], name="idempotency_past_parent"),
    models.Index(fields=["digest"], name="idempotency_past_digest"),
    SparseIndex(fields=["expires_at"], name="idempotency_past_expires"),
]
_OPERATIONS = [
    migrations.AlterField(
        "record", "resume_until", models.DateTimeField(db_column="resume_deadline", null=True)
    ),
    *(migrations.AddField("record", name, field) for name, field in _OF_RECORDS.items()),
    migrations.RemoveIndex("queuedcall", "idempotency_call_due"),
    migrations.RemoveIndex("queuedcall", "idempotency_call_failing"),
    migrations.AlterField(
        "queuedcall", "due_at", models.DateTimeField("due", db_column="next_try_at", null=True)
    ),
    migrations.AlterField("queuedcall", "name", models.CharField("function", max_length=200)),
    *(migrations.AddField("queuedcall", name, field) for name, field in _OF_CALLS.items()),
    *(migrations.AddIndex("queuedcall", index) for index in _INDEXES_OF_CALLS),
    _PAST_CALL,
    *(migrations.AddIndex("pastcall", index) for index in _INDEXES_OF_PAST_CALLS),
]

_STATES = choices("running", "indeterminate", "completed", "hook_failed", "discarded")
# The database knows nothing of these, yet SQLite would copy a table for each.
_IN_PYTHON = [
    migrations.AlterField("record", "state", models.CharField(choices=_STATES, max_length=13)),
]


class Migration(migrations.Migration):
    dependencies = [("django_idempotency", "0006_one_spelling")]

    operations = [Repeatable(_OPERATIONS), migrations.SeparateDatabaseAndState([], _IN_PYTHON)]
