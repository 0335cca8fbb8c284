"""What a test has the project's web process do."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from datetime import timedelta
from io import StringIO
from uuid import uuid4

from django.conf import settings
from django.core.management import CommandError, call_command
from django.db import connection, connections
from django.test import Client, override_settings

from django_idempotency import maintenance, queues, reconciliation, testing
from django_idempotency._calls import handing_over
from django_idempotency._engine import tenants
from django_idempotency.models import QueuedCall, Reconciliation, Record, Reservation

from . import shop
from .models import Payment

HAS_TENANTS = hasattr(settings, "TENANT_MODEL")

if HAS_TENANTS:
    from django_tenants.utils import schema_context

    from tests.tenants.models import Domain, Tenant


def in_schema(name):
    return schema_context(name) if name else nullcontext()


def create_tables(*models):
    with connection.schema_editor() as editor:
        for model in models:
            editor.create_model(model)


def migrate():
    # The public schema has payments too, so that a call which strays there leaves a trace.
    create_tables(Payment, *([Tenant, Domain] if HAS_TENANTS else []))
    call_command("migrate", verbosity=0)


def add_tenant(name):
    Tenant(schema_name=name).save(verbosity=0)
    with in_schema(name):
        create_tables(Payment)


def reset():
    handing_over._overdrawn_until.clear()
    for _alias, schema in tenants.places(["default"]):
        with in_schema(schema):
            for model in (QueuedCall, Record, Reconciliation):
                model.objects.all().delete()


def order(invoice_id):
    try:
        response = Client().post(f"/{invoice_id}/", headers={"Idempotency-Key": str(uuid4())})
    finally:
        connections.close_all()
    return response.status_code


def order_at_once(invoice_ids):
    with ThreadPoolExecutor(len(invoice_ids)) as threads:
        return list(threads.map(order, invoice_ids))


def queue(function, *each_arguments, schema=None):
    with in_schema(schema):
        for arguments in each_arguments:
            getattr(shop, function).later(*arguments)


def queue_for_tomorrow(function, *each_arguments):
    for arguments in each_arguments:
        getattr(shop, function).after(timedelta(days=1), *arguments)


def cancel(function, *arguments):
    return getattr(shop, function).cancel(*arguments)


def result_of(function, schema, *arguments):
    with in_schema(schema):
        assert getattr(shop, function).record(*arguments).state == "completed"
        return getattr(shop, function)(*arguments)


def advance(**duration):
    testing.advance(timedelta(**duration))


def run_after(**duration):
    advance(**duration)
    return maintenance.run_due()


def run_by_id_after(**duration):
    messages = []
    with override_settings(IDEMPOTENCY_QUEUE=lambda call_id: messages.append(call_id)):
        run_after(**duration)
    for message in messages * 2:
        queues.run(message)
    return len(messages)


def release():
    reconciliation.release(
        Reservation.objects.indeterminate().get(), note="Checked", worker_stopped=True
    )


def counts():
    output = StringIO()
    call_command("idempotency_status", "--json", stdout=output)
    return _not_zero(output)


def _not_zero(output):
    counts = json.loads(output.getvalue())
    return {name: count for name, count in counts.items() if count and "oldest" not in name}


def alarm_after(**duration):
    """The counts that are not zero, if the alert fails."""
    advance(**duration)
    output = StringIO()
    with suppress(CommandError):
        call_command("idempotency_status", "--json", "--fail-if-older-than=10", stdout=output)
        return None
    return _not_zero(output)
