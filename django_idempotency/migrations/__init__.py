"""Operations that let a migration be run again, and run in any schema or transaction."""

from collections.abc import Callable
from typing import Any

from django.db import DatabaseError, migrations

# What MySQL and MariaDB say of a table, column, index or constraint that is, or is not, there.
_DONE_ALREADY = {1050, 1054, 1060, 1061, 1091, 1826, 3821, 3822}


def choices(*values: str) -> list[tuple[str, str]]:
    return [(value, value.replace("_", " ").title()) for value in values]


class Repeatable(migrations.SeparateDatabaseAndState):
    """MySQL and MariaDB commit each change of schema, so there a second run skips what is done."""

    def __init__(self, operations: list[Any]) -> None:
        super().__init__(operations, operations)

    def database_forwards(self, app_label: str, editor: Any, old: Any, new: Any) -> None:
        with editor.connection.execute_wrapper(_unless_done):
            super().database_forwards(app_label, editor, old, new)


def _unless_done(execute: Callable[..., Any], sql: str, *args: Any) -> Any:
    try:
        return execute(sql, *args)
    except DatabaseError as error:
        is_done = error.args and error.args[0] in _DONE_ALREADY
        if not (is_done and sql.startswith(("ALTER", "CREATE", "DROP"))):
            raise


def search_indexes(expressions: dict[str, str]) -> Callable[[Any, Any], None]:
    """For `RunPython`: replaces format 1.1's two indexes on PostgreSQL with these."""

    def replace(apps: Any, editor: Any) -> None:
        if editor.connection.vendor != "postgresql":
            return
        with editor.connection.cursor() as cursor:
            cursor.execute(
                "SELECT relnamespace::regnamespace::text, relkind = 'p' FROM pg_class "
                "WHERE oid = 'django_idempotency_record'::regclass"
            )
            schema, is_partitioned = cursor.fetchone()
        # That way blocks no writes, but PostgreSQL refuses it in these two cases.
        how = "" if is_partitioned or editor.connection.in_atomic_block else "CONCURRENTLY"
        for name in ("idempotency_caller", "idempotency_endpoint"):
            # A failed build leaves an invalid index, and a bare name could find another schema's.
            editor.execute(f"DROP INDEX {how} IF EXISTS {schema}.{name}", None)
        for name, expression in expressions.items():
            columns = f"django_idempotency_record ((mode || ' ' || {expression}), created_at)"
            editor.execute(f"CREATE INDEX {how} {name} ON {columns}", None)

    return replace
