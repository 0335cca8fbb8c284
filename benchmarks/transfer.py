"""What users pay: the example's transfer, which is atomic already, with a distant database."""

import json
import select
import socket
import time
from functools import partial

from django.db import connection, connections

from django_idempotency import idempotency_exempt
from example_project.ledger.models import Account, Transfer
from example_project.ledger.views import TransferViewSet
from tests.support.concurrency import start_process

from . import views
from .harness import InProcessClient, interleaved_medians, new_key, print_table

BATCH, LATENCY_SECONDS = 5, 0.001


@idempotency_exempt
class Unprotected(TransferViewSet):
    pass


def relay_slowly(listener, port):
    """One connection, whose every message to the server is held back."""
    client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
    for end in (client, server):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    while data := (source := select.select([client, server], [], [])[0][0]).recv(65536):
        if source is client:
            time.sleep(LATENCY_SECONDS)
        (server if source is client else client).sendall(data)


def measure(postgres, rounds):
    client, original = InProcessClient(), connections["default"]
    owner = client.token.user
    source, target = (Account.objects.create(owner=owner, balance=10**9) for _ in range(2))
    body = json.dumps({"source": source.pk, "target": target.pk, "amount": 1}).encode()
    for name, view in {"transfer": TransferViewSet, "bare-transfer": Unprotected}.items():
        views.VIEWS[name] = view.as_view({"post": "create"})
        before, send = Transfer.objects.count(), partial(client.post, name, new_key(), body)
        send(), send()
        assert Transfer.objects.count() - before == (1 if view is TransferViewSet else 2)

    def round_trip():
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = start_process(partial(relay_slowly, listener, postgres.port))
        distant = connections["default"] = original.copy()
        distant.settings_dict["PORT"] = listener.getsockname()[1]
        cases = {
            "`SELECT 1`": lambda: round_trip,
            "Unprotected": lambda: partial(client.post, "bare-transfer", None, body),
            "`RECEIPT`": lambda: partial(client.post, "transfer", new_key(), body),
        }
        seconds = interleaved_medians(cases, rounds, BATCH)
        distant.close()
        relay.join()
    connections["default"] = original
    base = seconds["Unprotected"]
    print_table(
        f"The example's transfer, a millisecond from its database: {rounds * BATCH} each.",
        ["", "ms", "Ratio"],
        [[name, f"{seconds[name] * 1000:.2f}", f"{seconds[name] / base:.2f}"] for name in cases],
    )
