"""The example ledger on real servers, seen from outside: over HTTP, and by SQL of our own."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from tests.support.servers import ROOT, Gunicorn, Postgres

ACCOUNTS, OPENING_BALANCE, TOKEN = 20, 1_000_000, "a-token-for-the-fault-suite"


@dataclass(frozen=True)
class Answer:
    """Status 0 is no answer at all."""

    status: int = 0
    data: object = None
    replayed: bool = False

    def __str__(self):
        code = self.data.get("code", "") if isinstance(self.data, dict) else ""
        return f"{self.status} {'replayed' if self.replayed else code}".strip()


def send(server, path, body, key, *, method="POST", **headers):
    headers = {f"X-{name.replace('_', '-')}": str(value) for name, value in headers.items()}
    headers |= {
        "Authorization": f"Token {TOKEN}",
        "Content-Type": "application/json",
        "Idempotency-Key": key,
    }
    with (
        suppress(ConnectionError, HTTPException),
        closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection,
    ):
        connection.request(method, path, json.dumps(body), headers)
        response = connection.getresponse()
        content = response.read()
        if response.getheader("Content-Type") != "application/json":
            return Answer(response.status if response.status >= 400 else 0)
        with suppress(ValueError):  # A worker can die between the headers and the body.
            return Answer(
                response.status, json.loads(content), "Idempotent-Replay" in response.headers
            )
    return Answer()


def transfer(server, key, source=1, target=2, amount=1, **headers):
    body = {"source": source, "target": target, "amount": amount, "reference": key}
    return send(server, "/transfers/", body, key, **headers)


def payout(server, key, source=1, target=None, amount=1, **headers):
    body = {"account": source, "amount": amount, "destination": key, "reference": key}
    return send(server, "/payouts/", body, key, **headers)


def checkout(server, key, **headers):
    body = {"amount": 1, "card": key, "email": f"{key}@example.com"}
    return send(server, "/checkout/", body, key, **headers)


def retried(request, *, while_=lambda answer: answer.status in (0, 500, 503), seconds=90):
    deadline = time.monotonic() + seconds
    while while_(answer := request()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return answer


def settled(request):
    """The answer once the key is no longer in progress."""
    return retried(request, while_=lambda answer: str(answer).endswith("in_progress"))


def database(port, **settings):
    address = {"HOST": "127.0.0.1", "PORT": port, "USER": "postgres", "NAME": "postgres"}
    return {"ENGINE": "django.db.backends.postgresql", "CONN_MAX_AGE": 600, **address, **settings}


class Ledger(ExitStack):
    """Everything that it starts ends with its `with` block."""

    def open(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.postgres = self.enter_context(Postgres(durable=True))
        self.databases = {"default": database(self.postgres.port)}
        self.manage("migrate", "--run-syncdb")
        self.postgres.query(
            f"""
            INSERT INTO auth_user
            VALUES (1, '', NULL, false, 'alice', '', '', '', false, true, now());
            INSERT INTO authtoken_token VALUES ('{TOKEN}', now(), 1);
            INSERT INTO ledger_account (owner_id, name, balance)
            SELECT 1, n, {OPENING_BALANCE} FROM generate_series(1, {ACCOUNTS}) n
            """
        )
        return self

    def environment(self):
        return {
            "DJANGO_SETTINGS_MODULE": "tests.faults.settings",
            "EXAMPLE_DATA_DIR": str(self.folder),
            "EXAMPLE_ABANDON_AFTER": "2",
            "FAULT_DATABASES": json.dumps(self.databases),
        }

    def manage(self, *arguments):
        environment = {**os.environ, **self.environment()}
        command = [sys.executable, "manage.py", *arguments]
        return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)

    def serve(self, *options, **environment):
        environment |= self.environment()
        return self.enter_context(Gunicorn("tests.faults.wsgi", environment, *options))

    @contextmanager
    def housekeeping(self):
        with open(self.folder / "housekeeping", "w") as log:
            command = [sys.executable, "-m", "tests.faults.housekeeper"]
            environment = {**os.environ, **self.environment()}
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            with subprocess.Popen(command, cwd=ROOT, env=environment, **streams):
                yield self.folder / "housekeeping"

    def provider(self, sql, *params):
        if not (self.folder / "provider.sqlite3").exists():
            return []
        with closing(sqlite3.connect(self.folder / "provider.sqlite3", timeout=20)) as store:
            return store.execute(sql, params).fetchall()

    def payments(self):
        """The keys that the provider has paid, each as often as it did."""
        return [key for (key,) in self.provider("SELECT destination FROM payment")]

    def transfers(self):
        return [row[0] for row in self.postgres.query("SELECT reference FROM ledger_transfer")]

    def effects(self, key):
        return (self.transfers() + self.payments()).count(key)
