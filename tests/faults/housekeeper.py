"""Runs the reconciler and the purge, over and over, until its standard input closes."""

import select
import sys
from contextlib import suppress
from pathlib import Path

import django
from django.core.management import CommandError, call_command
from django.db import Error, close_old_connections


def worker_has_stopped(reservation):
    """The app servers begin each request id with their process id."""
    return not Path("/proc", reservation.request_id.partition(".")[0]).exists()


def reconcile(reservation):
    from example_project.ledger import reconciler

    reconciler.reconcile(reservation, worker_stopped=worker_has_stopped(reservation))


def keep_house(*other_chores, pause=0.3):
    django.setup()
    while not select.select([sys.stdin], [], [], pause)[0]:
        with suppress(CommandError, Error):  # The database is down at times.
            call_command("reconcile_reservations", skip_checks=True)
            call_command("purge_expired", "--batch-size=50", skip_checks=True)
            for chore in other_chores:
                chore()
        close_old_connections()


if __name__ == "__main__":
    keep_house()
