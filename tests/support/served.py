"""Routes for the tests that run a server in another process."""

import os
import socket

os.environ["SERVING_TESTS"] = "1"

from example_project.asgi import application  # noqa: I001 (it sets Django up)

from django.urls import path
from rest_framework.decorators import api_view

from django_idempotency import idempotent
from tests import urls
from tests.support.api import create

__all__ = ["application"]


def ask_the_test(request):
    """Connect to the test's own socket, and go on when the test hangs up."""
    with socket.create_connection(("127.0.0.1", request.data["port"])) as gate:
        gate.recv(1)
    return create(request)


for mode in ("receipt", "reservation"):
    urls.urlpatterns.append(
        path(f"{mode}/", idempotent(mode=mode)(api_view(["POST"])(ask_the_test)))
    )
