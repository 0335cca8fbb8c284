"""Format 2's columns. The renamed ones fail every statement of an earlier release's process."""

from django.db import migrations, models
from django.utils import timezone

from ..models import SparseIndex
from . import Repeatable, choices, search_indexes

_KINDS = choices("request", "function", "step")
_ACTIONS = [
    ("released", "Released"),
    ("completed", "Completed"),
    ("erased", "Response erased"),
    ("late_result", "Late result"),
    ("user_erased", "User erased"),
    ("retried", "Call retried"),
    ("discarded", "Call discarded"),
    ("noted", "Late result noted"),
]
_QUEUED_CALL = migrations.CreateModel(
    "QueuedCall",
    [
        ("id", models.UUIDField(primary_key=True, serialize=False)),
        ("name", models.TextField("function")),
        ("key", models.CharField("key", max_length=255)),
        ("digest", models.UUIDField()),
        ("parent_id", models.UUIDField(null=True)),
        ("module", models.TextField()),
        ("schema_name", models.TextField(blank=True)),
        ("arguments", models.TextField()),
        ("created_at", models.DateTimeField("queued", default=timezone.now)),
        ("due_at", models.DateTimeField("due", null=True)),
        ("attempts", models.IntegerField("attempts", default=0)),
        ("failure", models.TextField("failure", blank=True)),
        ("failing_since", models.DateTimeField(null=True)),
        ("waiting_since", models.DateTimeField(default=timezone.now)),
        ("waits_for", models.UUIDField(null=True)),
        ("hand_over_at", models.DateTimeField(null=True)),
        ("handovers", models.IntegerField(default=0)),
    ],
    {
        "verbose_name": "queued call",
        "verbose_name_plural": "queued calls",
        "default_permissions": ("view",),
    },
)
_INDEXES = [
    ("record", models.Index(fields=["mode", "kind", "created_at"], name="idempotency_lists")),
    ("record", SparseIndex(fields=["operation_id"], name="idempotency_operation")),
    ("record", SparseIndex(fields=["parent_id"], name="idempotency_parent")),
    ("reconciliation", SparseIndex(fields=["needs_attention"], name="idempotency_audit_attention")),
    ("queuedcall", models.Index(fields=["due_at"], name="idempotency_call_due")),
    ("queuedcall", models.Index(fields=["hand_over_at"], name="idempotency_call_hand_over")),
    ("queuedcall", models.Index(fields=["key"], name="idempotency_call_key")),
    ("queuedcall", SparseIndex(fields=["parent_id"], name="idempotency_call_parent")),
    ("queuedcall", SparseIndex(fields=["failing_since"], name="idempotency_call_failing")),
    ("queuedcall", SparseIndex(fields=["waits_for"], name="idempotency_call_waits_for")),
]
_OPERATIONS = [
    migrations.RemoveConstraint("record", "idempotency_possible_state"),
    migrations.RunPython(search_indexes({}), hints={"model_name": "record"}),
    migrations.AlterField(
        "record",
        "digest",
        models.UUIDField(db_column="key_digest", primary_key=True, serialize=False),
    ),
    migrations.AlterField(
        "record",
        "expires_at",
        models.DateTimeField(db_column="expiry", null=True, verbose_name="expires"),
    ),
    migrations.RenameField("record", "attempt", "lease"),
    migrations.AddField(
        "record", "kind", models.CharField(choices=_KINDS, db_default="request", max_length=8)
    ),
    migrations.AddField("record", "schema_name", models.TextField(null=True)),
    migrations.AddField("record", "keyed_fingerprint", models.TextField(null=True)),
    migrations.AddField("record", "former_digest", models.UUIDField(null=True)),
    migrations.AddField("record", "store_response", models.BooleanField(null=True)),
    migrations.AddField("record", "stalls", models.SmallIntegerField(null=True)),
    migrations.AddField("record", "parent_id", models.UUIDField(null=True)),
    migrations.AddField("reconciliation", "schema_name", models.TextField(null=True)),
    migrations.AddField("reconciliation", "needs_attention", models.BooleanField(null=True)),
    migrations.RemoveIndex("record", "idempotency_mode_created"),
    _QUEUED_CALL,
    *(migrations.AddIndex(model, index) for model, index in _INDEXES),
]

# The database knows nothing of these, yet SQLite would copy a table for each.
_IN_PYTHON = [
    migrations.AlterField(
        "reconciliation", "action", models.CharField("action", choices=_ACTIONS, max_length=11)
    ),
    migrations.AlterField(
        "record", "created_at", models.DateTimeField("start time", default=timezone.now)
    ),
    migrations.AlterField(
        "reconciliation", "created_at", models.DateTimeField("time", default=timezone.now)
    ),
]


class Migration(migrations.Migration):
    dependencies = [("django_idempotency", "0004_search_indexes")]

    operations = [Repeatable(_OPERATIONS), migrations.SeparateDatabaseAndState([], _IN_PYTHON)]
