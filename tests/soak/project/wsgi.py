import gc
import os
import random
from contextlib import nullcontext
from importlib import import_module
from pkgutil import walk_packages
from unittest import mock

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.urls import get_resolver

import django_idempotency

from . import PLANTED

_application = get_wsgi_application()
_CODE = "encrypting" if settings.IDEMPOTENCY_ENCRYPTION_KEYS else "plain"

# Done before the fork, so that a killed worker's successor starts at once.
get_resolver().reverse_dict  # noqa: B018
for module in walk_packages(django_idempotency.__path__, "django_idempotency."):
    import_module(module.name)
if _CODE == "encrypting":
    import_module("cryptography.hazmat.primitives.ciphers.aead")
gc.freeze()


def application(environ, start_response):
    # The reconciler learns from the request id which worker has to be dead.
    environ["HTTP_X_REQUEST_ID"] = f"{os.getpid()}.{os.urandom(8).hex()}"

    def start(status, headers):
        return start_response(status, [*headers, ("Served-By", _CODE)])

    is_lost = PLANTED == "lost-commits" and environ["PATH_INFO"] == "/transfers/"
    is_lost = is_lost and random.random() < 0.5
    with mock.patch.object(connection, "commit", connection.rollback) if is_lost else nullcontext():
        return _application(environ, start)
