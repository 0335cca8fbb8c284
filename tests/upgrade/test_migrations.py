"""Migrating neither rewrites the table nor reads through it, so its size does not matter."""

from importlib import import_module

import pytest
from django.db import connection

from tests.support.api import KEY

TABLE = "django_idempotency_record"


def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall()


def test_on_postgresql(postgresql, old, migrate):
    old.send("/receipt/", KEY)
    where_it_lies = f"SELECT pg_relation_filenode('{TABLE}'), ctid, xmin FROM {TABLE}"
    before = ask(where_it_lies)
    migrate()
    assert ask(where_it_lies) == before
    checks = f"SELECT convalidated FROM pg_constraint WHERE conrelid = '{TABLE}'::regclass"
    assert ask(f"{checks} AND contype = 'c'") == [(False,)]


def test_on_mysql_and_mariadb(old, migrate, monkeypatch):
    if connection.vendor != "mysql":
        pytest.skip("needs MySQL or MariaDB")
    old.send("/receipt/", KEY)
    migration = "django_idempotency.migrations.0002_functions_and_steps"
    monkeypatch.setattr(import_module(migration), "_COPIED_IN_A_MOMENT", 0)
    tables = "innodb_sys_tables" if connection.mysql_is_mariadb else "innodb_tables"
    name = f"{connection.settings_dict['NAME']}/{TABLE}"
    tablespace = f"SELECT space FROM information_schema.{tables} WHERE name = '{name}'"
    before = ask(tablespace)
    migrate()
    assert ask(tablespace) == before != ()
    migrate("zero")  # The other tests need the constraint.
