"""The example ledger on real servers, seen from outside."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from tests.support.servers import ROOT, Gunicorn, Postgres

OPENING_BALANCE = OPENING_STOCK = 1_000_000
_SEED = f"""
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.core.management import call_command
from django.test import Client
from rest_framework.authtoken.models import Token
from example_project.ledger.models import Account, Product
from tests.faults.client import ACCOUNTS, CALLERS, CLOSED_SELLER, accounts_of

call_command("migrate", run_syncdb=True)
for pk in range(1, ACCOUNTS + 1):
    seller = "closed" if pk == CLOSED_SELLER else f"seller-{{pk}}"
    Product.objects.create(pk=pk, price=1, stock={OPENING_STOCK}, seller=seller)
for caller in range(1, CALLERS + 1):
    user = User.objects.create(pk=caller, username=f"caller-{{caller}}")
    Token.objects.create(user=user, key=f"token-{{caller}}")
    for account in accounts_of(caller):
        Account.objects.create(pk=account, owner=user, balance={OPENING_BALANCE})
    (client := Client()).force_login(user)
    Session.objects.filter(pk=client.session.session_key).update(session_key=f"session-{{caller}}")
"""


def database(port, **settings):
    address = {"HOST": "127.0.0.1", "PORT": port, "USER": "postgres", "NAME": "postgres"}
    return {"ENGINE": "django.db.backends.postgresql", "CONN_MAX_AGE": 600, **address, **settings}


class Ledger(ExitStack):
    """Everything that it starts ends with its `with` block.

    A process gets the settings that are current when it starts.
    """

    settings = "tests.faults.settings"
    abandon_after = 2
    encryption_key = planted = ""

    def open(self, copy_of=None):
        """Copying a new ledger's PostgreSQL is quicker than migrating another."""
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.postgres = self.enter_context(Postgres(durable=True, copy_of=copy_of))
        self.databases = {"default": database(self.postgres.port)}
        if not copy_of:
            self.manage("shell", "-c", _SEED)
        return self

    def environment(self):
        return {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": self.settings,
            "EXAMPLE_DATA_DIR": str(self.folder),
            "FAULT_ABANDON_AFTER": str(self.abandon_after),
            "FAULT_DATABASES": json.dumps(self.databases),
            "FAULT_ENCRYPTION_KEY": self.encryption_key,
            "FAULT_PLANTED": self.planted,
        }

    def manage(self, *arguments):
        command = [sys.executable, "manage.py", *arguments]
        return subprocess.check_output(command, cwd=ROOT, env=self.environment(), text=True)

    def serve(self, *options):
        return self.enter_context(Gunicorn("tests.faults.wsgi", self.environment(), *options))

    def housekeeping(self, *options):
        """The housekeeper's process, which the end of a `with` block stops."""
        return self._background("housekeeper", *options)

    def queue_workers(self):
        """The process that keeps two of them running. It is stopped in the same way."""
        return self._background("queue_workers")

    def _background(self, module, *options):
        command = [sys.executable, "-m", f"tests.faults.{module}", *options]
        with open(self.folder / module, "a") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            return subprocess.Popen(command, cwd=ROOT, env=self.environment(), **streams)

    def provider(self, sql, *params):
        if not (self.folder / "provider.sqlite3").exists():
            return []
        with closing(sqlite3.connect(self.folder / "provider.sqlite3", timeout=20)) as store, store:
            return store.execute(sql, params).fetchall()

    def effects(self, key):
        transfers = self.postgres.query("SELECT 1 FROM ledger_transfer WHERE reference = %s", [key])
        payments = self.provider("SELECT 1 FROM payment WHERE destination LIKE ?", f"%:{key}")
        return len(transfers + payments)
