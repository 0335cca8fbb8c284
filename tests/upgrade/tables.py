"""Builds a release's tables. Migrations cannot be reversed, so it drops them and starts over."""

from contextlib import contextmanager
from functools import cache

from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from .cases import TABLES, as_instance

APP = "django_idempotency"


def migrate(*target):
    call_command("migrate", APP, *target, verbosity=0)


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return list(cursor.fetchall()) if cursor.description else None


def drop():
    for table in (*TABLES, "pastcall"):
        sql(f"DROP TABLE IF EXISTS {APP}_{table}")
    MigrationRecorder(connection).migration_qs.filter(app=APP).delete()


@cache
def raw_models(migration=None):
    """By table, as of a migration or the latest. They show values as they are stored."""
    loader = MigrationLoader(None)
    node = (APP, migration) if migration else loader.graph.leaf_nodes(APP)[0]
    apps = loader.project_state(node).apps
    models = apps.all_models[APP]
    return {table: models[table] for table in TABLES if table in models}


def load(release, cases):
    now = timezone.now()
    for table, model in raw_models(release.migration).items():
        rows = (row for case in cases for row in case.rows[table])
        model.objects.bulk_create(as_instance(model, row, now) for row in rows)


@contextmanager
def left_by(release, cases):
    """The release's tables, with the rows of these cases. They end up fully migrated."""
    try:
        drop()
        migrate(release.migration)
        load(release, cases)
        yield
    except BaseException:
        drop()  # They may be in no state to be migrated.
        raise
    finally:
        migrate()


def contents(migration=None):
    """Every value of every row, by table, as of a migration or the latest."""
    found = {table: sql(f"SELECT * FROM {APP}_{table}") for table in raw_models(migration)}
    return {
        table: sorted(repr([bytes(v) if type(v) is memoryview else v for v in row]) for row in rows)
        for table, rows in found.items()
    }
