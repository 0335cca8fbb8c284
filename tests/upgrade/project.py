"""A project written against the release. Both the release and today's code run this same file.

So it uses the release's public names only, and none of the tests' other helpers.
"""

import ast
import io
import json
import multiprocessing
import os
import signal
import socket
from dataclasses import dataclass
from datetime import timedelta

from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import F
from django.test import Client, override_settings
from django.urls import path
from rest_framework.decorators import api_view
from rest_framework.response import Response

from django_idempotency import idempotent, maintenance, presets, reconciliation, scopes, signals
from django_idempotency.models import CommandReceipt, Reconciliation, Reservation
from tests.app.models import Entry

# Each is served at /NAME/.
PRESETS = {
    "reservation": presets.RESERVATION,
    "receipt": presets.RECEIPT,
    "liqi": presets.LIQI,
    "ietf": presets.IETF,
    "stripe": presets.STRIPE,
    "mucanda": presets.MUCANDA.replace(scope=scopes.per_header("X-Company")),
    "webhook": presets.WEBHOOK.replace(key_from=lambda request: request.headers["X-Event-Id"]),
}
VARIANTS = {
    "per-user": presets.RECEIPT.replace(scope=scopes.per_user),
    "combined": presets.RECEIPT.replace(
        scope=scopes.combine(scopes.shared("partners"), scopes.per_header("X-Company"))
    ),
    "own-fingerprint": presets.RECEIPT.replace(fingerprint=lambda request: request.data["amount"]),
}


def handle(request):
    """Headers steer it, since they are no part of a fingerprint."""
    request.META["handler_ran"] = True
    entry = Entry.objects.create(owner=request.idempotency.key)
    request.idempotency.note(provider_key=request.idempotency.downstream_key("provider"))
    if port := request.headers.get("X-Gate"):
        with socket.create_connection(("127.0.0.1", int(port))) as gate:
            gate.recv(1)
    match request.headers.get("X-Ending"):
        case "client_error":
            return Response({"detail": "Not enough money."}, status=402)
        case "exception":
            time_out()
        case "failing_hook":
            transaction.on_commit(time_out)
        case "death":
            os.kill(os.getpid(), signal.SIGKILL)
    return Response({"id": entry.pk, "payee": "João"}, 201, headers={"Location": f"/{entry.pk}/"})


def time_out():
    raise TimeoutError


VIEWS = {
    f"{name}/": idempotent(policy)(api_view(["POST"])(handle))
    for name, policy in (PRESETS | VARIANTS).items()
}
urlpatterns = [path(route, view) for route, view in VIEWS.items()]


@dataclass
class Answer:
    outcome: str  # "ran", "replayed", a refusal such as "in_progress", or "error".
    status: int
    headers: dict
    body: bytes


@dataclass
class Project:
    """What a client and an operator can do. Arguments and results must bear pickling."""

    token: str

    def send(self, path, key, body=None, *, content_type="application/json", headers=()):
        """POST, with the key wherever a preset looks for it. A body that is not bytes is JSON."""
        if not isinstance(body, bytes):
            body = json.dumps({"amount": 10} if body is None else body)
        headers = {
            "Authorization": f"Token {self.token}",
            "X-Company": "acme",
            **dict.fromkeys(("Idempotency-Key", "X-Idempotency-Key", "X-Event-Id"), key),
            **dict(headers),
        }
        heard = ["error"]

        def listen(signal, event, **kwargs):
            heard.append("replayed" if signal is signals.replayed else event.reason)

        signals.replayed.connect(listen)  # Weakly, so until this call returns.
        signals.refused.connect(listen)
        client = Client(raise_request_exception=False)
        response = client.generic("POST", path, body, content_type, headers=headers)
        ran = "handler_ran" in response.wsgi_request.META
        outcome = "ran" if ran else heard[-1].removeprefix("idempotency_")
        return Answer(outcome, response.status_code, dict(response.headers), response.content)

    def send_and_die(self, path, key):
        """From a worker that gets SIGKILL in the handler, after its write."""
        connection.close()  # A child must not share its parent's socket.
        worker = multiprocessing.get_context("fork").Process(
            target=self.send, args=(path, key), kwargs={"headers": {"X-Ending": "death"}}
        )
        worker.start()
        worker.join()
        assert worker.exitcode == -signal.SIGKILL

    def release(self, key, **options):
        reconciliation.release(self._record(key), note="It did not happen.", **options)

    def complete(self, key, **options):
        response = {"status": 201, "body": {"reconciled": True}, **options}
        reconciliation.complete(self._record(key), note="It happened.", **response)

    def erase(self, key):
        reconciliation.erase_response(self._record(key), note="The customer asked.")

    def reconcile(self):
        """Run the command with a reconciler that releases all it is given. Gives those keys."""
        keys = set()

        def reconciler(reservation):
            keys.add(reservation.key)
            reconciliation.release(reservation, note="It did not happen.", worker_stopped=True)

        with override_settings(IDEMPOTENCY_RECONCILER=reconciler):
            self.manage("reconcile_reservations")
        return keys

    def purge(self):
        return maintenance.purge_expired().deleted

    def manage(self, *arguments):
        call_command(*arguments, stdout=(output := io.StringIO()))
        return output.getvalue()

    def evaluate(self, snippet, **names):
        """Run statements among this module's names. Gives the value of a closing expression."""
        module, namespace = ast.parse(snippet), {**globals(), **names}
        last = module.body.pop() if isinstance(module.body[-1], ast.Expr) else None
        exec(compile(module, "<snippet>", "exec"), namespace)
        return last and eval(ast.unparse(last), namespace)

    def let_time_pass(self, key, **duration):
        columns = ("created_at", "abandon_at", "completed_at", "expires_at")
        for model in (Reservation, CommandReceipt):
            earlier = {column: F(column) - timedelta(**duration) for column in columns}
            model.objects.filter(key=key).update(**earlier)

    def rows(self):
        """Every field of every record and audit entry, by model and primary key."""
        return {
            (model.__name__, row.pk): {
                field.name: _picklable(getattr(row, field.name)) for field in model._meta.fields
            }
            for model in (Reservation, CommandReceipt, Reconciliation)
            for row in model.objects.all()
        }

    def _record(self, key):
        [record] = [*Reservation.objects.filter(key=key), *CommandReceipt.objects.filter(key=key)]
        return record


def _picklable(value):
    return bytes(value) if isinstance(value, memoryview) else value
