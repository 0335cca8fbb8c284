"""Two app servers and a cron process on one PostgreSQL, each of which can be replaced or killed."""

import base64
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.faults.client import CALLERS, accounts_of
from tests.faults.ledger import OPENING_BALANCE, Ledger, database
from tests.support.servers import ROOT, Gunicorn, Postgres

_PROJECT = "tests.soak.project"
_WORKERS_EACH = 3
_SEED = f"""
import json
from django.contrib.auth.models import User
from django.test import Client
from rest_framework.authtoken.models import Token
from example_project.ledger.models import Account

sessions = []
for caller, accounts in { {n: list(accounts_of(n)) for n in range(1, CALLERS + 1)} }.items():
    user = User.objects.create(pk=caller, username=f"caller-{{caller}}")
    Token.objects.create(user=user, key=f"token-{{caller}}")
    for account in accounts:
        Account.objects.create(pk=account, owner=user, balance={OPENING_BALANCE})
    (client := Client()).force_login(user)
    sessions.append(client.cookies["sessionid"].value)
print(json.dumps(sessions))
"""


class Deployment(Ledger):
    """A process gets the keys that are current when it starts."""

    def open(self, planted):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.keys, self.planted = "", planted
        self.postgres = self.enter_context(Postgres(durable=True))
        self.databases = {"default": database(self.postgres.port)}
        self.manage("migrate")
        self.sessions = dict(enumerate(json.loads(self.manage("shell", "-v0", "-c", _SEED)), 1))
        self.servers = [self._start_server(), self._start_server()]
        self.cron = self._start_cron()
        return self

    def environment(self):
        return {
            **super().environment(),
            "DJANGO_SETTINGS_MODULE": f"{_PROJECT}.settings",
            "SOAK_KEYS": self.keys,
            "SOAK_PLANTED": self.planted,
        }

    def roll_first_server(self):
        self._replace_server(0)

    def roll_the_rest(self):
        self._replace_server(1)
        self.stop_cron()
        self.cron = self._start_cron()

    def give_first_server_a_key(self):
        self.keys = base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()
        self.roll_first_server()

    def reencrypt(self):
        self.manage("idempotency_reencrypt")

    def crash_database(self):
        self.postgres.stop()
        self.postgres.start()

    def workers(self):
        masters = [server.process.pid for server in self.servers]
        lists = [Path(f"/proc/{pid}/task/{pid}/children").read_text() for pid in masters]
        return [int(pid) for children in lists for pid in children.split()]

    def expire(self, keys):
        """Gives the purge work. It waits for no lock, so that it deadlocks with nothing."""
        self.postgres.query(
            "UPDATE django_idempotency_record SET expires_at = now() WHERE digest IN ("
            "SELECT digest FROM django_idempotency_record "
            "WHERE key = ANY(%s) AND expires_at IS NOT NULL FOR UPDATE SKIP LOCKED)",
            [keys],
        )

    def stop_cron(self):
        self.cron.communicate()

    def records_purged(self):
        return sum(map(int, re.findall(r"Deleted (\d+)", (self.folder / "cron").read_text())))

    def _replace_server(self, place):
        old, self.servers[place] = self.servers[place], self._start_server()
        old.stop()

    def _start_server(self):
        server = Gunicorn(f"{_PROJECT}.wsgi", self.environment(), f"--workers={_WORKERS_EACH}")
        return self.enter_context(server)

    def _start_cron(self):
        command = [sys.executable, "-m", f"{_PROJECT}.housekeeper"]
        with open(self.folder / "cron", "a") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            return self.enter_context(
                subprocess.Popen(command, **streams, **self._process_options())
            )

    def _process_options(self):
        return {"cwd": ROOT, "env": {**os.environ, **self.environment()}}
