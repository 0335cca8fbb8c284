from typing import Any

from django.db import migrations, models

from . import Repeatable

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

    def database_backwards(self, app_label: str, editor: Any, old: Any, new: Any) -> None:
        model, connection = old.apps.get_model(app_label, self.model_name), editor.connection
        if not self.allow_migrate_model(connection.alias, model):
            return
        with connection.cursor() as cursor:
            present = connection.introspection.get_constraints(cursor, model._meta.db_table)
        if self.constraint.name in present:
            super().database_backwards(app_label, editor, old, new)


def _is_large(model: Any, connection: Any) -> bool:
    return model.objects.using(connection.alias)[_COPIED_IN_A_MOMENT:].exists()


_OPERATIONS = [
    migrations.RemoveConstraint(
        model_name="record",
        name="idempotency_possible_state",
    ),
    migrations.AddField(
        model_name="record",
        name="abandon_after",
        field=models.DurationField(null=True),
    ),
    migrations.AddField(
        model_name="record",
        name="attempt",
        field=models.UUIDField(null=True),
    ),
    migrations.AddField(
        model_name="record",
        name="operation_id",
        field=models.UUIDField(null=True),
    ),
    migrations.AddField(
        model_name="record",
        name="resume_until",
        field=models.DateTimeField(null=True),
    ),
    migrations.AddField(
        model_name="record",
        name="resume_within",
        field=models.DurationField(null=True),
    ),
    migrations.AddField(
        model_name="record",
        name="step_name",
        field=models.TextField(null=True),
    ),
    migrations.AddField(
        model_name="record",
        name="step_names",
        field=models.JSONField(null=True),
    ),
    migrations.AddField(
        model_name="record",
        name="waived_steps",
        field=models.JSONField(null=True),
    ),
    migrations.AlterField(
        model_name="reconciliation",
        name="mode",
        field=models.CharField(
            choices=[
                ("reservation", "Reservation"),
                ("receipt", "Receipt"),
                ("resumable", "Resumable"),
            ],
            max_length=11,
        ),
    ),
    migrations.AlterField(
        model_name="record",
        name="mode",
        field=models.CharField(
            choices=[
                ("reservation", "Reservation"),
                ("receipt", "Receipt"),
                ("resumable", "Resumable"),
            ],
            max_length=11,
        ),
    ),
    AddConstraintUnchecked(
        model_name="record",
        constraint=models.CheckConstraint(
            condition=models.Q(
                models.Q(
                    models.Q(
                        ("expires_at", None),
                        ("response_body", None),
                        ("response_status", None),
                        models.Q(
                            ("state", "running"),
                            models.Q(
                                ("state", "indeterminate"),
                                models.Q(("mode", "receipt"), _negated=True),
                            ),
                            _connector="OR",
                        ),
                    ),
                    models.Q(
                        ("response_status__isnull", False),
                        models.Q(
                            ("state", "completed"),
                            models.Q(("mode", "receipt"), ("state", "hook_failed")),
                            _connector="OR",
                        ),
                    ),
                    ("state", "done"),
                    models.Q(("mode", "fn_receipt"), ("state", "hook_failed")),
                    _connector="OR",
                ),
                models.Q(("mode", "receipt"), ("abandon_at__isnull", False), _connector="OR"),
            ),
            name="idempotency_possible_state",
        ),
    ),
]


class Migration(migrations.Migration):
    dependencies = [
        ("django_idempotency", "0001_initial"),
    ]

    operations = [Repeatable(_OPERATIONS)]
