"""The example ledger, with a worker that dies at the moment that X-Die-At names."""

import os
from uuid import uuid4

from django.urls import get_resolver

from example_project.wsgi import application as ledger

from . import shards
from .kills import dying_at

get_resolver().url_patterns  # noqa: B018 (loaded before the fork, so that workers start at once)


def application(environ, start_response):
    # The reconciler learns from the request id which worker has to be dead.
    environ["HTTP_X_REQUEST_ID"] = f"{os.getpid()}.{uuid4().hex}"
    shards.current.set(environ.get("HTTP_X_SHARD", "default"))
    if not (moment := environ.get("HTTP_X_DIE_AT")):
        return ledger(environ, start_response)
    with dying_at(int(moment)):
        return ledger(environ, start_response)
