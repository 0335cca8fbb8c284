"""Runs the reconciler and the purge, over and over, until its standard input closes."""

import select
import sys
from contextlib import suppress
from pathlib import Path

import django
from django.core.management import CommandError, call_command
from django.db import Error, connections


def reconcile(reservation):
    from example_project.ledger import reconciler

    worker = reservation.request_id.partition(".")[0]
    reconciler.reconcile(reservation, worker_stopped=not Path("/proc", worker).exists())


if __name__ == "__main__":
    django.setup()
    while not select.select([sys.stdin], [], [], 0.3)[0]:
        with suppress(CommandError, Error):  # The database is down at times.
            call_command("reconcile_reservations", skip_checks=True)
            call_command("purge_expired", "--batch-size=50", skip_checks=True)
        connections.close_all()
