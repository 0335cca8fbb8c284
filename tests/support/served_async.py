"""Async routes for uvicorn. Each handler writes, and then waits for the test to let it go."""

import asyncio
import json
from datetime import timedelta

from tests.support.served import application  # It sets Django up.

# isort: split
import adrf.decorators
from django.db.backends.signals import connection_created
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.csrf import csrf_exempt

from django_idempotency import idempotent
from django_idempotency._engine import duplicates
from tests import urls
from tests.app.models import Entry
from tests.support.concurrency import PATIENCE
from tests.support.ninja import new_api, view_of

__all__ = ["application"]

opened = set()
connection_created.connect(lambda connection, **kwargs: opened.add(connection), weak=False)


async def ask_the_test(request):
    entry = await Entry.objects.acreate()
    reader, writer = await asyncio.open_connection("127.0.0.1", json.loads(request.body)["port"])
    await reader.read()
    writer.close()
    return JsonResponse({"id": entry.pk}, status=201)


async def status(request):
    still_open = sum(each.connection is not None for each in list(opened))
    return JsonResponse({"waiting": len(duplicates._waiters), "connections": still_open})


async def count(request):
    return JsonResponse({"entries": await Entry.objects.acount()})


urls.urlpatterns += [path("status/", status), path("count/", count)]
for mode in ("receipt", "reservation"):
    protected = idempotent(mode=mode, wait=timedelta(seconds=PATIENCE))
    api = new_api()
    api.post("")(protected(ask_the_test))
    open_view = adrf.decorators.api_view(["POST"])(ask_the_test)
    open_view.cls.permission_classes = []
    urls.urlpatterns += [
        path(f"django/{mode}/", csrf_exempt(protected(ask_the_test))),
        path(f"ninja/{mode}/", view_of(api)),
        path(f"adrf/{mode}/", protected(open_view)),
    ]
