from typing import Any

from django.db import migrations, models
from django.db.models import Q

from . import Repeatable, choices

_COPIED_IN_A_MOMENT = 10_000


class AddConstraintUnchecked(migrations.AddConstraint):
    """Without reading the rows that are there: they met the stricter one that it replaces.

    MySQL and MariaDB would copy the table under a lock, so a large one goes without.
    """

    def database_forwards(self, app_label: str, editor: Any, old: Any, new: Any) -> None:
        model, connection = new.apps.get_model(app_label, self.model_name), editor.connection
        if not self.allow_migrate_model(connection.alias, model):
            return
        if connection.vendor == "postgresql":
            editor.execute(f"{self.constraint.create_sql(model, editor)} NOT VALID", None)
        elif connection.vendor != "mysql" or not (
            editor.collect_sql or _is_large(model, connection)
        ):
            editor.add_constraint(model, self.constraint)


def _is_large(model: Any, connection: Any) -> bool:
    return model.objects.using(connection.alias)[_COPIED_IN_A_MOMENT:].exists()


_MODES = choices("reservation", "receipt", "resumable")
_UNFINISHED = Q(expires_at=None, response_body=None, response_status=None) & (
    Q(state="running") | Q(state="indeterminate") & ~Q(mode="receipt")
)
_FINISHED = Q(response_status__isnull=False) & (
    Q(state="completed") | Q(mode="receipt", state="hook_failed")
)
_STATES = _UNFINISHED | _FINISHED | Q(state="done") | Q(mode="fn_receipt", state="hook_failed")
_POSSIBLE = models.CheckConstraint(
    condition=_STATES & (Q(mode="receipt") | Q(abandon_at__isnull=False)),
    name="idempotency_possible_state",
)
_OPERATIONS = [
    migrations.RemoveConstraint("record", "idempotency_possible_state"),
    migrations.AddField("record", "abandon_after", models.DurationField(null=True)),
    migrations.AddField("record", "attempt", models.UUIDField(null=True)),
    migrations.AddField("record", "operation_id", models.UUIDField(null=True)),
    migrations.AddField("record", "resume_until", models.DateTimeField(null=True)),
    migrations.AddField("record", "resume_within", models.DurationField(null=True)),
    migrations.AddField("record", "step_name", models.TextField(null=True)),
    migrations.AddField("record", "step_names", models.JSONField(null=True)),
    migrations.AddField("record", "waived_steps", models.JSONField(null=True)),
    migrations.AlterField(
        "reconciliation", "mode", models.CharField(choices=_MODES, max_length=11)
    ),
    migrations.AlterField("record", "mode", models.CharField(choices=_MODES, max_length=11)),
    AddConstraintUnchecked("record", _POSSIBLE),
]


class Migration(migrations.Migration):
    dependencies = [("django_idempotency", "0001_initial")]

    operations = [Repeatable(_OPERATIONS)]
