"""The indexes of the console's search by caller and by path or function name.

Only PostgreSQL gets them. MariaDB cannot index an expression, so they are not on the model.
"""

from typing import Any

from django.db import migrations

_TABLE = "django_idempotency_record"


class OnPostgreSQL(migrations.RunSQL):
    def database_forwards(self, app_label: str, editor: Any, old: Any, new: Any) -> None:
        if _applies(self, app_label, editor, new):
            for statement in self.sql:
                editor.execute(statement, None)

    def database_backwards(self, app_label: str, editor: Any, old: Any, new: Any) -> None:
        if _applies(self, app_label, editor, new):
            for statement in self.reverse_sql or ():
                editor.execute(statement, None)


def _applies(operation: Any, app_label: str, editor: Any, state: Any) -> bool:
    connection, model = editor.connection, state.apps.get_model(app_label, "record")
    is_routed_here = operation.allow_migrate_model(connection.alias, model)
    return is_routed_here and connection.vendor == "postgresql"


def _index(name: str, expression: str) -> OnPostgreSQL:
    # A build that failed has left an invalid index under the name.
    drop = f"DROP INDEX CONCURRENTLY IF EXISTS {name}"
    columns = f"(mode || ' ' || {expression}), created_at"
    create = f"CREATE INDEX CONCURRENTLY {name} ON {_TABLE} ({columns})"
    return OnPostgreSQL([drop, create], [drop])


class Migration(migrations.Migration):
    atomic = False  # A concurrent build blocks no writes, but cannot be inside a transaction.

    dependencies = [
        ("django_idempotency", "0003_caller_id"),
    ]

    operations = [
        _index("idempotency_caller", "lower(left(split_part(actor, ',', 1), 200))"),
        _index("idempotency_endpoint", "left(coalesce(nullif(path, ''), view_name), 200)"),
        # Until then the planner has no statistics on the expressions.
        OnPostgreSQL([f"ANALYZE {_TABLE}"], []),
    ]
