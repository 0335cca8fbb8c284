"""The project's code. A payment goes wrong when a test has left a file that tells it to."""

import os
import signal
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from django.db import connection
from django.db.models.signals import post_save, pre_save
from django.http import HttpResponse
from django.urls import path

from django_idempotency import current, idempotent, once, signals
from tests.support.servers import wait_until

from .models import Payment


@once("pay", key=lambda invoice_id: invoice_id, mode="receipt")
def pay(invoice_id):
    Payment.objects.create(invoice_id=invoice_id)


@once("charge", key=lambda invoice_id: invoice_id, mode="reservation")
def charge(invoice_id):
    Payment.objects.create(invoice_id=invoice_id)


@once("hook", key=lambda invoice_id: invoice_id, mode="receipt", queue="hooks")
def hook(invoice_id):
    Payment.objects.create(invoice_id=invoice_id)


@once(
    "ordered",
    key=lambda invoice_id: invoice_id,
    serial_by=lambda invoice_id: invoice_id % 2,
    mode="receipt",
)
def ordered(invoice_id):
    Payment.objects.create(invoice_id=invoice_id)


@once("slow", key=str, mode="resumable", abandon_after=timedelta(seconds=1))
def slow(invoice_id):
    meet_mishap("while_sending")


@once(
    "mail", key=lambda invoice_id: invoice_id, mode="reservation", time_limit=timedelta(seconds=2)
)
def mail(invoice_id):
    meet_mishap("while_sending")
    return "sent"


@once("name the tenant", key=lambda: "only", mode="receipt")
def name_the_tenant():
    return [type(connection.tenant).__name__, connection.tenant.schema_name]


def everyone(request):
    return "everyone"


@idempotent(mode="receipt", scope=everyone)
def order(request, invoice_id):
    pay.later(invoice_id)
    return HttpResponse(status=202)


urlpatterns = [path("<int:invoice_id>/", order)]


def meet_mishap(moment):
    for planned in Path(os.environ["MISHAPS"], moment).glob("*"):
        met = planned.parent.with_name(f"met-{planned.name}")
        with suppress(FileNotFoundError):
            planned.rename(met)
            return suffer(planned.stem, met)
    return None


def suffer(mishap, met):
    def hang():
        wait_until(lambda: not met.exists(), "the test to go on")

    match mishap:
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "decline":
            current().mark_no_effect()
            raise ConnectionRefusedError("No such PaymentMethod")
        case "hang":
            hang()
        case "ignore_soft_limit":
            with suppress(Exception):
                hang()
            hang()


pre_save.connect(lambda **kwargs: meet_mishap("before_write"), Payment, weak=False)
post_save.connect(lambda **kwargs: meet_mishap("before_commit"), Payment, weak=False)
signals.completed.connect(lambda **kwargs: meet_mishap("after_commit"), weak=False)
