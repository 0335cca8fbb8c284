"""The example ledger, with a worker that dies at the moment that X-Die-At names."""

import gc
import os
import random
from contextlib import ExitStack
from importlib import import_module
from pkgutil import walk_packages
from unittest import mock

from django.conf import settings
from django.db import connection
from django.urls import get_resolver

import django_idempotency
from example_project.wsgi import application as ledger

from . import shards
from .kills import dying_at

_SERVED_BY = "encrypting" if os.environ["FAULT_ENCRYPTION_KEY"] else "plain"

# Done before the fork, so that a killed worker's successor starts at once.
get_resolver().reverse_dict  # noqa: B018
for module in walk_packages(django_idempotency.__path__, "django_idempotency."):
    import_module(module.name)
import_module("cryptography.hazmat.primitives.ciphers.aead")
gc.freeze()
gc.set_threshold(50_000)


def application(environ, start_response):
    # The reconciler learns from the request id which worker has to be dead.
    environ["HTTP_X_REQUEST_ID"] = f"{os.getpid()}.{os.urandom(8).hex()}"
    shards.current.set(environ.get("HTTP_X_SHARD", "default"))

    def start(status, headers):
        return start_response(status, [*headers, ("Served-By", _SERVED_BY)])

    with ExitStack() as faults:
        if moment := environ.get("HTTP_X_DIE_AT"):
            faults.enter_context(dying_at(int(moment)))
        may_be_lost = settings.PLANTED == "lost-commits" and environ["PATH_INFO"] == "/transfers/"
        if may_be_lost and random.random() < 0.5:
            faults.enter_context(mock.patch.object(connection, "commit", connection.rollback))
        return ledger(environ, start)
