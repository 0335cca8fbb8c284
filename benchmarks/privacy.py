"""Re-encrypting a table and erasing a user from it, while another process serves requests."""

import secrets
from functools import partial
from io import StringIO

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connections
from django.test import override_settings

from django_idempotency._phases import FINISHED
from django_idempotency.models import Record
from django_idempotency.reconciliation import erase_user

from .growth import Table
from .harness import print_table
from .upkeep import beside_requests


def measure_table(table):
    user = User.objects.create(username="erased")
    finished = Record.objects.filter(state__in=FINISHED)
    # One seeded record in sixteen, and none of those that are replayed meanwhile.
    theirs = finished.filter(key__startswith="0", path="/transfers/")
    owned = theirs.update(caller_id=f"user:{user.pk}")
    with override_settings(IDEMPOTENCY_ENCRYPTION_KEYS=[secrets.token_urlsafe(32)]):
        reencrypt = partial(call_command, "idempotency_reencrypt", stdout=StringIO())
        figures = beside_requests(table, "Re-encrypting", reencrypt, finished.count())
        assert not finished.exclude(fingerprint__startswith="sealed:").exists()
        erase = partial(erase_user, user, note="Asked.")
        figures |= beside_requests(table, "`erase_user`", erase, owned)
        assert Record.objects.filter(key="").count() == owned
    return figures


def measure(postgres, sizes):
    original, columns = connections["default"], []
    for size in sizes:
        table = Table(postgres, size)
        columns.append(measure_table(table))
        name = table.connection.settings_dict["NAME"]
        table.connection.close()
        postgres.query(f"DROP DATABASE {name} WITH (FORCE)")
    connections["default"] = original
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    print_table(
        "Re-encrypting and erasing.", ["Stored records", *(f"{size:,}" for size in sizes)], rows
    )
