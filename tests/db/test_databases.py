"""Replicas, shards, the schema and what a request costs in SQL."""

from contextlib import closing
from datetime import timedelta
from functools import partial, wraps
from unittest.mock import patch

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import connection, transaction
from django.db.backends.postgresql.base import Cursor
from django.db.backends.postgresql.psycopg_any import IsolationLevel
from django.db.backends.utils import CursorWrapper
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from rest_framework.response import Response

from django_idempotency import idempotent, reconciliation
from django_idempotency.models import CommandReceipt, Record, Reservation
from tests.app.models import Entry
from tests.support.api import KEY, Entries, replayed
from tests.support.manual import examples


class FrozenReplica:
    def db_for_read(self, model, **hints):
        return "default" if model._meta.app_label in ("auth", "authtoken") else "replica"

    def db_for_write(self, model, **hints):
        return "default"


@pytest.fixture
def lagging_replica(settings):
    settings.DATABASE_ROUTERS = [FrozenReplica()]


def test_replay_authorisation_asks_the_write_database(mode, lagging_replica, policy, mount, alice):
    @mount
    @idempotent(policy)
    class View(Entries):
        def update(self, request, pk):
            return Response(Entry.objects.filter(pk=pk).update(amount=1))

    path = f"/x/{Entry.objects.create().pk}/"
    assert [replayed(alice.send("PUT", path)) for _ in range(2)] == [False, True]
    Entry.objects.using("default").delete()
    assert alice.send("PUT", path).status_code == 410
    assert Entry.objects.all().db == "replica"


def test_reconciliation_asks_the_write_database(lagging_replica, make_stuck):
    make_stuck()
    reconciliation.release(Reservation.objects.indeterminate().get(), note="not paid")
    assert not Reservation.objects.exists()


def test_each_shard_keeps_its_own_keys(mode, atomic_requests, settings, serve, alice):
    def shard(request):
        return request.headers["X-Shard"]

    def act(request):
        Entry.objects.using(shard(request)).create()
        return Response(status=request.data["status"])

    settings.IDEMPOTENCY_DATABASES = ["default", "other"]
    serve(act, using=shard)
    for alias in ("other", "default"):
        responses = [alice.post({"status": 201}, headers={"X-Shard": alias}) for _ in range(2)]
        assert [replayed(response) for response in responses] == [False, True]
        assert Record.objects.using(alias).count() == Entry.objects.using(alias).count() == 1
    alice.post({"status": 500}, key="fails", headers={"X-Shard": "other"})
    assert Entry.objects.using("other").count() == (1 if mode == "receipt" else 2)


@pytest.mark.parametrize("using", ["other", lambda request: "other", lambda request: None])
def test_an_unlisted_database_is_a_configuration_error(mode, serve, new_caller, using):
    handler = serve(using=using)
    with pytest.raises(ImproperlyConfigured, match="IDEMPOTENCY_DATABASES"):
        new_caller("bob", raise_request_exception=True).post()
    assert handler.runs == 0


def test_time_is_stored_in_utc(mode, serve, alice, settings):
    settings.TIME_ZONE = "America/Sao_Paulo"
    serve()
    alice.post()
    assert abs(Record.objects.get().created_at - timezone.now()) < timedelta(minutes=30)


def test_each_proxy_shows_its_own_mode(mode, serve, alice):
    serve()
    alice.post()
    counts = (CommandReceipt.objects.count(), Reservation.objects.count())
    assert counts == ((1, 0) if mode == "receipt" else (0, 1))


def test_the_migrations_match_the_models():
    call_command("makemigrations", "django_idempotency", "ledger", check=True, dry_run=True)


def statements(send):
    with CaptureQueriesContext(connection) as queries:
        assert send().status_code == 201
    return [query["sql"].split()[0] for query in queries]


def test_a_first_create_adds_two_statements(
    postgresql, mode, atomic_requests, policy, mount, alice
):
    mount(Entries, "plain/")
    mount(idempotent(policy)(type("View", (Entries,), {})))
    plain, protected = statements(lambda: alice.post(path="/plain/")), statements(alice.post)
    work = [[verb for verb in run if verb not in ("BEGIN", "COMMIT")] for run in (plain, protected)]
    # A savepoint and its release show whether the request's transaction survived the handler.
    assert len(work[1]) - len(work[0]) == (4 if atomic_requests and mode == "reservation" else 2)
    if mode == "receipt":
        inside = protected[protected.index("BEGIN") : protected.index("COMMIT")]
        assert inside.count("INSERT") == 2
        # Django is left an empty transaction to end, which psycopg never sends to the server.
        after = protected[protected.index("COMMIT") + 1 :]
        assert after == (["BEGIN", "COMMIT"] if atomic_requests else [])
    else:
        assert statements(lambda: alice.post(key=None)) == plain


def test_a_replay_writes_nothing(postgresql, mode, atomic_requests, serve, alice):
    def row_version():
        with connection.cursor() as cursor:
            cursor.execute("SELECT ctid, xmin, xmax FROM django_idempotency_record")
            return cursor.fetchall()

    def watch(execute, sql, params, many, context):
        result = execute(sql, params, many, context)
        with connection.connection.cursor() as unwatched:
            unwatched.execute("SELECT txid_current_if_assigned()")
            transaction_ids.add(unwatched.fetchone()[0])
        return result

    serve()
    alice.post()
    before, transaction_ids = row_version(), set()
    with connection.execute_wrapper(watch):
        assert replayed(alice.post())
    assert (row_version(), transaction_ids) == (before, {None})


def test_nothing_outlives_the_transaction(postgresql, mode, atomic_requests, serve, alice):
    serve()
    alice.post()
    alice.post()
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
        )
        assert cursor.fetchall() == []


@pytest.mark.parametrize(
    ("options", "isolation"),
    [
        ({}, "read committed"),
        ({"server_side_binding": True}, "read committed"),
        ({"isolation_level": IsolationLevel.SERIALIZABLE}, "serializable"),
    ],
)
def test_a_handler_gets_the_connection_as_it_was_configured(
    postgresql, mode, serve, alice, options, isolation
):
    @transaction.atomic
    def act(request):
        list(Entry.objects.select_for_update().iterator())  # Fails if the driver is in autocommit.
        with connection.cursor() as cursor:
            cursor.execute("SHOW transaction_isolation")
            return Response(cursor.fetchone()[0])

    serve(act, retention=None if mode == "receipt" else timedelta(hours=1))
    connection.close()
    with patch.dict(connection.settings_dict, OPTIONS=options), closing(connection):
        first, second = alice.post(), alice.post()
    assert (first.json(), replayed(second)) == (isolation, True)


def set_tenant_at_begin(execute, *args):
    """As row-level security is set up: once, ahead of a transaction's first statement."""
    driver = connection.connection
    is_idle = driver.info.transaction_status == 0
    if connection.in_atomic_block and is_idle:
        driver.cursor().execute("SET LOCAL app.tenant = 'acme'")
    return execute(*args)


class TenantWrapper(CursorWrapper):
    def execute(self, *args):
        return set_tenant_at_begin(super().execute, *args)


class TenantCursor(Cursor):
    def execute(self, sql, params=None, **options):
        if sql.startswith("SET"):
            return super().execute(sql)
        return set_tenant_at_begin(super().execute, sql, params)


def patched_for_tenants(method_name):
    original = getattr(CursorWrapper, method_name)
    method = wraps(original)(lambda *args: set_tenant_at_begin(original, *args))
    return patch.object(CursorWrapper, method_name, method)


@pytest.mark.parametrize(
    "hooked",
    [
        lambda: connection.execute_wrapper(set_tenant_at_begin),
        lambda: patch.object(connection, "make_cursor", partial(TenantWrapper, db=connection)),
        lambda: patch.object(connection.connection, "cursor_factory", TenantCursor),
        lambda: patched_for_tenants("execute"),
        lambda: patched_for_tenants("_execute"),
    ],
    ids=["execute_wrapper", "backend", "cursor_factory", "patched", "patched_within"],
)
def test_a_projects_set_local_reaches_the_handler(postgresql, mode, serve, alice, hooked):
    @transaction.atomic
    def act(request):
        with connection.cursor() as cursor:
            cursor.execute("SELECT current_setting('app.tenant', true)")
            return Response(cursor.fetchone())

    serve(act)
    with hooked():
        first, second = alice.post(), alice.post()
    assert (first.json(), replayed(second)) == (["acme"], True)


def test_the_manuals_vacuum_setting(postgresql, db):
    (sql,) = examples("docs/performance.md", "sql")
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(sql)
        cursor.execute(
            "SELECT reloptions FROM pg_class WHERE relname = %s", [Record._meta.db_table]
        )
        assert cursor.fetchone() == (["autovacuum_vacuum_scale_factor=0.02"],)
        transaction.set_rollback(True)


def test_the_hooks_that_place_and_compare_a_request_can_read_its_key(mode, serve, alice):
    seen = {}

    def using(request):
        seen["using"] = request.idempotency.key
        return "default"

    def fingerprint(request):
        seen["fingerprint"] = request.idempotency.key

    serve(using=using, fingerprint=fingerprint)
    alice.post()
    assert seen == {"using": KEY, "fingerprint": KEY}
