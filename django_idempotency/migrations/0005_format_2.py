"""Format 2's columns. The renamed ones fail every statement of an earlier release's process."""

from django.db import migrations, models
from django.utils import timezone

from ..models import SparseIndex
from . import Repeatable, choices, search_indexes

_KINDS = choices("request", "function", "step")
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
    migrations.AddField("reconciliation", "schema_name", models.TextField(null=True)),
    migrations.AddIndex(
        "record", SparseIndex(fields=["operation_id"], name="idempotency_operation")
    ),
    migrations.RemoveIndex("record", "idempotency_mode_created"),
    migrations.AddIndex(
        "record", models.Index(fields=["mode", "kind", "created_at"], name="idempotency_lists")
    ),
]

# The database knows nothing of these, yet SQLite would copy a table for each.
_IN_PYTHON = [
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
