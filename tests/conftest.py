import gc
from contextlib import nullcontext
from datetime import timedelta
from itertools import compress

import pytest
from django.conf import settings as django_settings
from django.contrib.auth.models import User
from django.core.signals import request_started
from django.db import connection, connections, transaction
from django.test.utils import setup_databases, teardown_databases
from django.urls import clear_url_caches, path
from rest_framework.authtoken.models import Token
from rest_framework.routers import SimpleRouter
from rest_framework.views import APIView

from django_idempotency import Policy, idempotent, signals
from django_idempotency._calls.registry import registry
from django_idempotency._engine import format_1
from django_idempotency._http.statements import _begin_watching, watch_requests
from django_idempotency.models import Record, Reservation
from tests import urls
from tests.app.models import Entry
from tests.support.api import KEY, Caller, Handler, create, refusal
from tests.support.servers import IN_CI, NotInstalled, find_program

_FILLED_BY_MIGRATE = {"auth_permission", "django_content_type", "django_migrations"}
# With --share, a server leaves these folders to SQLite, and SQLite leaves the rest to the server.
_SHARE_OF_SQLITE = {"adapters", "console", "http", "manual"}
_NEVER_SHARED = {"contract", "db"}


def pytest_configure():
    gc.set_threshold(50_000)  # At the default, collecting garbage takes a seventh of a run.


def pytest_addoption(parser):
    purpose = "run all of tests/contract on every adapter, rather than on DRF alone"
    parser.addoption("--whole-contract", action="store_true", help=purpose)
    purpose = "leave out what the other of SQLite and a server is running"
    parser.addoption("--share", action="store_true", help=purpose)


def _is_left_out(item, *, sharing):
    on_sqlite = connection.vendor == "sqlite"
    if item.get_closest_marker("any_database"):
        return not on_sqlite
    folder = item.path.parent.name
    if not sharing or folder in _NEVER_SHARED:
        return False
    needs_server = {"postgresql", "row_locks", "side_by_side"} & set(item.fixturenames)
    return on_sqlite != (folder in _SHARE_OF_SQLITE and not needs_server)


def pytest_collection_modifyitems(config, items):
    left_out = {item for item in items if _is_left_out(item, sharing=config.option.share)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def django_db_setup(django_test_environment, django_db_blocker):
    with django_db_blocker.unblock():
        created = setup_databases(verbosity=0, interactive=False, serialized_aliases=())
        tables = set(connection.introspection.table_names()) - _FILLED_BY_MIGRATE
    gc.freeze()  # Or each full collection walks every test that pytest has collected.
    yield tables
    with django_db_blocker.unblock():
        connections.close_all()
        teardown_databases(created, verbosity=0)


@pytest.fixture(autouse=True)
def real_transactions(request, django_db_setup, django_db_blocker):
    """Tests commit for real. Deleting their rows is far quicker than Django's flush."""
    if request.node.get_closest_marker("django_db") or request.cls:
        yield
        return
    with django_db_blocker.unblock():
        format_1.has_trace("default")  # A process looks once, and no test is to count that.
        yield
        if format_1.has_trace("default"):
            format_1.forget_traces()
        django_settings.PROVIDER_STORE.unlink(missing_ok=True)
        for alias in ("default", "other"):
            assert not connections[alias].in_atomic_block
            _empty(connections[alias], django_db_setup)


@pytest.fixture(autouse=True)
def no_namesakes_left():
    """Tests give one name to various functions, which would fail a later test's system check."""
    yield
    for by_path in registry.values():
        for later_namesake in list(by_path)[1:]:
            del by_path[later_namesake]


def _empty(database, tables):
    with database.cursor() as cursor:
        cursor.execute(f"SELECT {', '.join(f'EXISTS (SELECT 1 FROM {name})' for name in tables)}")
        used = list(compress(tables, cursor.fetchone()))
        if not used:
            return
        # Only MySQL checks foreign keys before the commit.
        is_mysql = database.vendor == "mysql"
        unchecked = database.constraint_checks_disabled() if is_mysql else nullcontext()
        with unchecked, transaction.atomic(database.alias):
            for table in used:
                cursor.execute(f"DELETE FROM {table}")


@pytest.fixture(params=["receipt", "reservation"])
def mode(request):
    return request.param


@pytest.fixture
def set_atomic_requests(monkeypatch):
    def set_for(alias="default", *, on=True):
        monkeypatch.setitem(connections.settings[alias], "ATOMIC_REQUESTS", on)
        watch_requests()

    yield set_for
    request_started.disconnect(_begin_watching)


@pytest.fixture(params=[False, True], ids=["autocommit", "atomic_requests"])
def atomic_requests(request, set_atomic_requests):
    set_atomic_requests(on=request.param)
    return request.param


@pytest.fixture
def side_by_side(request, mode, atomic_requests):
    if mode == "receipt" or atomic_requests:
        request.getfixturevalue("row_locks")


@pytest.fixture
def row_locks():
    if connection.vendor == "sqlite":
        pytest.skip("SQLite has one writer, so a second request can only wait")


@pytest.fixture
def postgresql():
    if connection.vendor != "postgresql":
        pytest.skip("needs PostgreSQL")


@pytest.fixture(scope="session")
def program():
    def find(*names):
        for name in names:
            try:
                return find_program(name)
            except NotInstalled:
                continue
        return (pytest.fail if IN_CI else pytest.skip)(f"{names[0]} is not installed")

    return find


@pytest.fixture
def mount():
    """Route a view at /x/ for one test."""
    original = list(urls.urlpatterns)

    def add(view, route="x/"):
        if hasattr(view, "get_extra_actions"):
            router = SimpleRouter()
            router.register(route.strip("/"), view, basename=route.strip("/"))
            urls.urlpatterns[:0] = router.urls
        else:
            urls.urlpatterns.insert(
                0, path(route, view.as_view() if isinstance(view, type) else view)
            )
        clear_url_caches()
        return view

    yield add
    urls.urlpatterns[:] = original
    clear_url_caches()


@pytest.fixture
def policy(request):
    """Optional keys kept for a day, in the test's mode if it has one."""
    mode = request.getfixturevalue("mode") if "mode" in request.fixturenames else "reservation"
    return Policy(mode=mode, required=mode == "resumable", retention=timedelta(hours=24))


@pytest.fixture
def serve(mount, policy):
    """Mount a protected handler at /x/ and below. Keywords override the policy's fields."""

    def add(act=create, policy=policy, *, view=None, **fields):
        handler = Handler(act)
        methods = dict.fromkeys(
            ("get", "post", "put", "patch", "delete"),
            lambda self, request, **kwargs: handler(request),
        )
        cls = idempotent(policy, **fields)(type("X", (APIView,), {**methods, **(view or {})}))
        mount(cls, "x/<path:rest>")
        mount(cls)
        return handler

    return add


@pytest.fixture
def new_caller():
    def make(name, **options):
        user = User.objects.create(username=name)
        token = Token.objects.create(user=user)
        caller = Caller(f"Token {token.key}", **options)
        caller.user, caller.token = user, token
        return caller

    return make


@pytest.fixture
def alice(new_caller):
    return new_caller("alice")


@pytest.fixture
def make_stuck(serve, alice):
    """Leave a reservation indeterminate. The endpoint works again afterwards."""

    def fail(request):
        request.idempotency.note(provider_reference="pay_77")
        raise TimeoutError

    def make(key=KEY, *, using="default", method="POST", path="/x/", **options):
        handler = serve(fail, Policy(using=using))
        assert alice.send(method, path, key=key, **options).status_code == 500
        handler.act = create
        return Reservation.objects.using(using).get(key=key)

    return make


@pytest.fixture
def events():
    """The signals sent, as (name, event)."""
    sent, receivers = [], {}
    for name in ("completed", "replayed", "refused", "became_indeterminate", "reconciled"):
        receivers[name] = lambda event, name=name, **kwargs: sent.append((name, event))
        getattr(signals, name).connect(receivers[name])
    yield sent
    for name, receiver in receivers.items():
        getattr(signals, name).disconnect(receiver)


@pytest.fixture
def assert_failed(mode, alice):
    """A failed receipt left nothing, a resumable is interrupted, and a reservation is blocked."""

    def check(handler):
        handler.act = create
        if mode == "receipt":
            assert (Entry.objects.count(), Record.objects.count()) == (0, 0)
            assert alice.post().status_code == 201
        elif mode == "resumable":
            command_id = Reservation.objects.interrupted().get().command_id
            assert (alice.post().status_code, handler.runs) == (201, 2)
            assert Record.objects.get(response_status=201).command_id == command_id
        else:
            assert refusal(alice.post()) == (503, "indeterminate")
            assert handler.runs == 1

    return check
