"""Runs the reconciler and the purge, over and over, until its standard input closes.

With --soak it also stands in for a person, and gives the purge work.
"""

import select
import sys
from contextlib import suppress
from pathlib import Path

import django
from django.core.management import CommandError, call_command
from django.db import Error, close_old_connections, connection
from django.db.models.functions import Now


def worker_has_stopped(reservation):
    """The app servers and the queue's workers begin each request id with their process id."""
    return not Path("/proc", reservation.request_id.partition(".")[0]).exists()


def reconcile(reservation):
    from django_idempotency import reconciliation
    from example_project.ledger import reconciler

    from .checkout import fulfil

    reconciler.reconcile(reservation, worker_stopped=worker_has_stopped(reservation))
    if reservation.view_name == "checkout" and reservation.steps.exists():
        reconciliation.resume(
            reservation, lambda done: fulfil(done["order"]), reached=["order"], note="No client."
        )


def settle_mails():
    """As a person would, who can see the mail provider's log. Anything else stays blocked."""
    from django_idempotency import reconciliation
    from django_idempotency.models import Reservation
    from example_project.ledger import provider
    from example_project.ledger.models import Order

    blocked = Reservation.objects.indeterminate()
    for mail in blocked.filter(view_name__in=["checkout/mail", "order.notify"]):
        if not (mail.failure or worker_has_stopped(mail)):
            continue
        which = {"command_id": mail.operation_id} if mail.operation_id else {"pk": mail.key}
        order = Order.objects.get(**which)
        cause = mail.failure or "its worker never reported back"
        with suppress(reconciliation.StateChanged):
            if f"Order {order.pk} is {order.status}" in provider.mails(order.email):
                reconciliation.complete(mail, result=None, by="person", note=f"{cause}; sent")
            else:
                note = f"{cause}; not sent"
                reconciliation.release(mail, worker_stopped=True, by="person", note=note)


def expire_forgotten_keys():
    from django_idempotency.models import Record

    with connection.cursor() as cursor:
        cursor.execute("DELETE FROM forgotten RETURNING key")
        keys = [key for (key,) in cursor.fetchall()]
    Record.objects.filter(key__in=keys).exclude(expires_at=None).update(expires_at=Now())


def keep_house(*, is_soak):
    django.setup()
    while not select.select([sys.stdin], [], [], 1 if is_soak else 0.3)[0]:
        with suppress(CommandError, Error):  # The database is down at times.
            if is_soak:
                settle_mails()
                expire_forgotten_keys()
            call_command("reconcile_reservations", skip_checks=True)
            call_command("purge_expired", "--batch-size=50", skip_checks=True)
        close_old_connections()


if __name__ == "__main__":
    keep_house(is_soak="--soak" in sys.argv)
