"""The migrations survive a failure, and work wherever a project may keep the tables."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import count

import pytest
from django.db import connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader

from . import cases, tables
from .project import keys_for
from .releases import RELEASES, V1_1
from .retries import assert_gets_its_due
from .tables import APP, sql

pytestmark = pytest.mark.slow

RECORDS = f"{APP}_record"
MIGRATIONS = sorted(name for app, name in MigrationLoader(None).graph.nodes if app == APP)
# To fail at one of these leaves what failing at the next change would.
CHANGE_NOTHING = ("SELECT", "SHOW", "PRAGMA", "BEGIN", "SAVEPOINT", "RELEASE", "ROLLBACK", "SET")


class Injected(Exception):
    pass


@pytest.fixture
def no_tables():
    tables.drop()
    yield
    tables.drop()
    tables.migrate()


def apply(migration):
    """Quicker than the command, which goes on to look for permissions to create."""
    MigrationExecutor(connection).migrate([(APP, migration)])


def fail_at(number, migration):
    """The statement that was made to fail, or None if the migration has no more."""
    numbers, failed = count(), []

    def execute(proceed, statement, *arguments):
        is_change = not str(statement).lstrip().upper().startswith(CHANGE_NOTHING)
        if is_change and next(numbers) == number:
            failed.append(str(statement))
            raise Injected
        return proceed(statement, *arguments)

    def run():
        try:
            with connection.execute_wrapper(execute):
                apply(migration)
        except (Injected, transaction.TransactionManagementError):  # SQLite's clean-up fails too.
            return failed[0]
        finally:
            connection.close()

    # On a connection that ends as a process's would: Django may leave its transaction open.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def schema():
    described = {}
    with connection.cursor() as cursor:
        for table in (f"{APP}_{table}" for table in cases.TABLES):
            columns = connection.introspection.get_table_description(cursor, table)
            described[table] = (
                {(each.name, each.type_code, each.null_ok, each.default) for each in columns},
                connection.introspection.get_constraints(cursor, table),
            )
    return described


def rows_less_times():
    return {
        (table, row.pk): {
            name: bytes(value) if isinstance(value, memoryview) else value
            for name, value in vars(row).items()
            if name != "_state" and not isinstance(value, datetime)
        }
        for table, model in tables.raw_models().items()
        for row in model.objects.all()
    }


def assert_retries_get_their_due(stored):
    for case in stored:
        with keys_for(case):
            assert_gets_its_due(case)


@pytest.mark.parametrize("migration", MIGRATIONS)
def test_a_migration_can_run_again_after_any_statement_failed(no_tables, migration):
    def begin():
        tables.drop()
        earlier = MIGRATIONS[: MIGRATIONS.index(migration)]
        for release in [each for each in RELEASES if each.migration in earlier][-1:]:
            apply(release.migration)
            tables.load(release, cases.read_all(release))
            apply(earlier[-1])

    def finish():
        apply(MIGRATIONS[-1])
        return schema(), rows_less_times()

    begin()
    undisturbed = finish()
    for number in count():
        begin()
        if not (statement := fail_at(number, migration)):
            break
        print("Running again after", statement)
        assert finish() == undisturbed
    assert number > 0


def test_the_whole_chain_runs_inside_a_transaction(postgresql, no_tables, alice):
    stored = []
    with transaction.atomic():
        for release in RELEASES:
            tables.migrate(release.migration)
            tables.load(release, of_release := cases.read(release))
            stored += of_release
        tables.migrate()
    assert_retries_get_their_due(stored)


def partition(release):
    digest = tables.raw_models(release.migration)["record"]._meta.pk.column
    indexes = sql(
        f"SELECT pg_get_indexdef(indexrelid) FROM pg_index "
        f"WHERE indrelid = '{RECORDS}'::regclass AND NOT indisprimary"
    )
    sql(f"CREATE TABLE parted (LIKE {RECORDS} INCLUDING CONSTRAINTS) PARTITION BY HASH ({digest})")
    sql(f"DROP TABLE {RECORDS}")
    sql(f"ALTER TABLE parted RENAME TO {RECORDS}")
    sql(f"ALTER TABLE {RECORDS} ADD PRIMARY KEY ({digest})")
    for part in range(2):
        bounds = f"FOR VALUES WITH (MODULUS 2, REMAINDER {part})"
        sql(f"CREATE TABLE {RECORDS}_{part} PARTITION OF {RECORDS} {bounds}")
    for (definition,) in indexes:
        sql(definition)


def search_indexes(schema_name):
    where = f"schemaname = '{schema_name}' AND indexdef ~ 'split_part|COALESCE'"
    return sql(f"SELECT indexname FROM pg_indexes WHERE {where}")


def test_a_partitioned_table_is_migrated(postgresql, no_tables, alice, release):
    tables.migrate(release.migration)
    partition(release)
    tables.load(release, stored := cases.read(release))
    tables.migrate()
    assert search_indexes("public") == []
    assert_retries_get_their_due(stored)


def public_catalogue():
    return sql(
        "SELECT c.oid, relname, relfilenode, attname, "
        "ARRAY(SELECT conname::text FROM pg_constraint WHERE conrelid = c.oid ORDER BY 1) "
        "FROM pg_class c JOIN pg_attribute ON attrelid = c.oid "
        "WHERE relnamespace = 'public'::regnamespace ORDER BY 1, 4"
    )


def test_a_second_schema_is_migrated_without_touching_public(postgresql, no_tables, alice):
    tables.migrate(V1_1.migration)
    tables.load(V1_1, stored := cases.read(V1_1))
    public = public_catalogue(), tables.contents(V1_1.migration)
    assert len(search_indexes("public")) == 2
    sql("CREATE SCHEMA tenant")
    try:
        sql("CREATE TABLE tenant.django_migrations (LIKE django_migrations INCLUDING ALL)")
        sql("SET search_path = tenant, public")
        tables.migrate(V1_1.migration)
        assert len(search_indexes("tenant")) == 2
        sql("DROP INDEX tenant.idempotency_caller")  # Now its name leads to public's.
        tables.load(V1_1, stored)
        tables.migrate()
        assert search_indexes("tenant") == []
        assert_retries_get_their_due(stored)
    finally:
        sql("RESET search_path")
        sql("DROP SCHEMA tenant CASCADE")
    assert (public_catalogue(), tables.contents(V1_1.migration)) == public
