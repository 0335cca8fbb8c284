"""A django-tenants project, which needs a database engine and so a process of its own.

Two tenants, whose users have one pk, send one key. It prints what came of that, as JSON.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import dj_database_url
import django
from django.conf import settings
from django.core import checks
from django.core.management import call_command
from django.db import connection, transaction
from django.test import Client, override_settings
from django.urls import path

from tests.support.manual import examples

urlpatterns = []


def configure(database, key_table_in):
    apps = {
        "SHARED_APPS": ["django_tenants", "tests.tenants", "django.contrib.contenttypes"],
        "TENANT_APPS": ["django.contrib.auth", "django.contrib.contenttypes", "tests.app"],
    }
    for name in key_table_in.split():
        apps[name].append("django_idempotency")
    engine = {"ENGINE": "django_tenants.postgresql_backend", "NAME": database}
    settings.configure(
        **apps,
        INSTALLED_APPS=list(dict.fromkeys(apps["SHARED_APPS"] + apps["TENANT_APPS"])),
        DATABASES={"default": {**dj_database_url.config(), **engine}},
        DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
        MIDDLEWARE=["django_tenants.middleware.main.TenantMainMiddleware"],
        TENANT_MODEL="tenants.Tenant",
        TENANT_DOMAIN_MODEL="tenants.Domain",
        PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["*"],
        SECRET_KEY="only-for-the-tests",
    )
    django.setup()


def create_tenants():
    from django.contrib.auth.models import User
    from django_tenants.utils import tenant_context

    from tests.app.models import Entry
    from tests.tenants.models import Domain, Tenant

    with connection.schema_editor() as editor:
        editor.create_model(Tenant)
        editor.create_model(Domain)
    call_command("migrate_schemas", shared=True, verbosity=0)
    for name in "ab":
        tenant = Tenant(schema_name=name)
        with transaction.atomic():  # As the admin does.
            tenant.save(verbosity=0)
        Domain.objects.create(tenant=tenant, domain=f"{name}.example")
        with tenant_context(tenant), connection.schema_editor() as editor:
            editor.create_model(Entry)
            User.objects.create_user("alice", password="pw", pk=1)


def post(tenant, mode, key):
    headers = {"Host": f"{tenant}.example", "Authorization": "Basic YWxpY2U6cHc="}
    response = Client(headers=headers).post(f"/{mode}/", headers={"Idempotency-Key": key})
    connection.close()
    return {
        "status": response.status_code,
        "replay": "Idempotent-Replay" in response,
        **response.json(),
    }


def route(name, mode, meanwhile):
    from rest_framework.decorators import api_view
    from rest_framework.response import Response

    from django_idempotency import idempotent
    from tests.app.models import Entry

    @idempotent(mode=mode)
    @api_view(["POST"])
    def view(request):
        Entry.objects.create(owner=request.idempotency.key)
        meanwhile(request)
        return Response(
            {
                "schema": connection.schema_name,
                "entries": Entry.objects.filter(owner=request.idempotency.key).count(),
                "downstream": request.idempotency.downstream_key("charge"),
            },
            status=201,
        )

    urlpatterns.append(path(f"{name}/", view))


def overlap(mode, key, answers):
    """B sends the key while A's handler runs, and then both retry."""
    answers.clear()
    first = post("a", mode, key)
    return [first, *answers, post("a", mode, key), post("b", mode, key)]


def one_invoice_each():
    """Both tenants call a function for their invoice 1, in each mode."""
    from django_tenants.utils import schema_context

    from django_idempotency import current, exceptions, once

    def call(function, tenant):
        with schema_context(tenant):
            try:
                return function(1)
            except exceptions.Conflict as conflict:
                return [str(conflict), function.record(1)]

    def pay(invoice):
        return [connection.schema_name, current().downstream_key("charge")]

    modes = ("receipt", "reservation", "resumable")
    functions = [once(mode, key=str, mode=mode)(pay) for mode in modes]
    return [[call(function, tenant) for tenant in "aba"] for function in functions]


def in_schema_of_dispatch(mode):
    """A request, its retry and its commit hook, where the view itself enters b's schema."""
    from django_tenants.utils import schema_context
    from rest_framework.response import Response
    from rest_framework.views import APIView

    from django_idempotency import idempotent

    @idempotent(mode=mode)
    class Switching(APIView):
        def dispatch(self, request):
            with schema_context("b"):
                return super().dispatch(request)

        def post(self, request):
            transaction.on_commit(lambda: hooks.append(connection.schema_name))
            return Response({}, status=201)

    hooks = []
    urlpatterns.append(path(f"switching-{mode}/", Switching.as_view()))
    answers = [post("a", f"switching-{mode}", f"switching {mode}") for _ in range(2)]
    return [[each["status"], each["replay"]] for each in answers] + hooks


def erase_alice_of_a():
    """What each tenant's Alice then gets for her key."""
    from django_tenants.utils import schema_context

    from django_idempotency import reconciliation

    for tenant in "ab":
        post(tenant, "plain", f"of {tenant}")
    with schema_context("a"):
        reconciliation.erase_user(1, note="Asked.")
    return [post(tenant, "plain", f"of {tenant}")["status"] for tenant in "ab"]


def after_adding_the_schema(scope):
    """The retry of a request that an earlier release stored under the built-in scope."""
    from django_tenants.utils import schema_context

    from django_idempotency._engine import format_1
    from django_idempotency.models import Record

    post("a", "plain", "old")
    with schema_context("a"):
        Record.objects.filter(key="old").update(schema_name=None)
        format_1.forget_traces()
    with override_settings(IDEMPOTENCY_SCOPE=scope):
        return post("a", "plain", "old")


def indexes_by_schema():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT schemaname, array_agg(indexname::text ORDER BY indexname) FROM pg_indexes "
            "WHERE tablename = 'django_idempotency_record' GROUP BY 1"
        )
        return dict(cursor.fetchall())


def main():
    configure(*sys.argv[1:])
    create_tenants()
    answers, report = [], {}

    for mode in ("receipt", "reservation"):

        def send_as_b(request, mode=mode):
            if connection.schema_name == "a":
                with ThreadPoolExecutor() as pool:
                    answers.append(pool.submit(post, "b", mode, request.idempotency.key).result())

        route(mode, mode, send_as_b)
    route("plain", "reservation", bool)

    names = {"__name__": "manual"}
    exec(next(code for code in examples("docs/scopes.md") if "schema_name" in code), names)
    for name, scope in {
        "built in": names["scopes"].per_credential,
        "recipe": names["per_tenant"],
    }.items():
        with override_settings(IDEMPOTENCY_SCOPE=scope):
            report[name] = {
                "checks": [
                    message.id for message in checks.run_checks(tags=["django_idempotency"])
                ],
                **{
                    mode: overlap(mode, f"{name} {mode}", answers)
                    for mode in ("receipt", "reservation")
                },
            }
    report["one key"] = [post(tenant, "plain", "k") for tenant in "ab"]
    report["functions"], report["erasure"] = one_invoice_each(), erase_alice_of_a()
    report["old key"] = after_adding_the_schema(names["per_tenant"])
    report["switching"] = [in_schema_of_dispatch(mode) for mode in ("receipt", "reservation")]
    report["indexes"] = indexes_by_schema()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
