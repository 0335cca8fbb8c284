"""Calls the WSGI application in process, and times things fairly."""

import gc
import random
import time
import tracemalloc
from base64 import urlsafe_b64encode
from collections import defaultdict
from io import BytesIO
from secrets import token_bytes
from statistics import median
from uuid import uuid4

from django.conf import settings
from django.contrib.auth.models import User
from django.core.handlers.wsgi import WSGIHandler
from django.core.management import call_command
from django.core.signals import setting_changed
from django.db import connection, connections
from rest_framework.authtoken.models import Token

from django_idempotency._encryption import keyring

BODY = b'{"amount": 10}'
ENCRYPTION_KEY = urlsafe_b64encode(token_bytes(32)).decode()


class InProcessClient:
    def __init__(self):
        user, _ = User.objects.get_or_create(username="alice", is_superuser=True, is_staff=True)
        self.token = Token.objects.get_or_create(user=user)[0]
        self.application = WSGIHandler()

    def post(self, view, key, body=BODY):
        headers = {"HTTP_IDEMPOTENCY_KEY": key} if key else {}
        self._send(view, "application/json", body, headers, expected=201)

    def post_form(self, view, key):
        body = f"amount=10&idempotency_key={key}".encode()
        self._send(view, "application/x-www-form-urlencoded", body, {}, expected=302)

    def _send(self, view, content_type, body, headers, expected):
        environ = {
            "REQUEST_METHOD": "POST",
            "PATH_INFO": f"/{view}/",
            "HTTP_HOST": "localhost",
            "HTTP_AUTHORIZATION": f"Token {self.token.key}",
            "CONTENT_TYPE": content_type,
            "CONTENT_LENGTH": str(len(body)),
            "wsgi.input": BytesIO(body),
            "wsgi.url_scheme": "http",
            **headers,
        }
        response = self.application(environ, lambda *args: None)
        response.close()
        assert response.status_code == expected, (view, response.status_code, response.content)


class Database:
    """A migrated database of its own, which `use` makes the default."""

    def __init__(self, postgres, name):
        postgres.query(f"CREATE DATABASE {name}")
        self.connection = connection.copy()
        self.connection.settings_dict["NAME"] = name
        self.use()
        call_command("migrate", run_syncdb=True, verbosity=0)

    def use(self):
        connections["default"] = self.connection


def new_key():
    return str(uuid4())


def set_encryption(on):
    name, keys = "IDEMPOTENCY_ENCRYPTION_KEYS", [ENCRYPTION_KEY] if on else []
    if getattr(settings, name, []) != keys:
        setattr(settings, name, keys) if on else delattr(settings, name)
        setting_changed.send(None, setting=name, value=keys, enter=on)
        keyring()  # A process does this once, so it is not for a timed request to do.


def interleaved_medians(cases, rounds, batch):
    """Seconds for each case. A case is called untimed, and gives the function to time.

    Cases take turns in short batches and in random order, so that the machine's moods are
    shared. The first tenth of the rounds is a warm-up.
    """
    samples, order, shuffler = defaultdict(list), list(cases), random.Random(0)
    for round_number in range(-(rounds // 10) - 1, rounds):
        shuffler.shuffle(order)
        for name in order:
            for timed in [cases[name]() for _ in range(batch)]:
                start = time.perf_counter()
                timed()
                if round_number >= 0:
                    samples[name].append(time.perf_counter() - start)
    return {name: median(times) for name, times in samples.items()}


def print_table(title, heading, rows):
    print(f"\n{title}\n")
    for cells in (heading, ["---"] * len(heading), *rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def peak_bytes(function):
    gc.collect()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
