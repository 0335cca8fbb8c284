"""An on_commit hook has failed whatever it raised, and whatever interrupted it."""

import asyncio
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync
from asgiref.testing import ApplicationCommunicator
from django.core.handlers.asgi import ASGIHandler
from django.db import transaction

from django_idempotency.models import Record
from tests.support.api import KEY, create, replayed
from tests.support.concurrency import PATIENCE
from tests.support.servers import wait_until

FAILED = {"receipt": "hook_failed", "reservation": "indeterminate"}


def with_hook(hook, robust):
    @transaction.atomic
    def act(request):
        transaction.on_commit(hook, robust=robust)
        return create(request)

    return act


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit])
def test_a_hook_that_is_interrupted_has_failed(
    mode, atomic_requests, serve, alice, caplog, error, robust
):
    def notify():
        raise error

    serve(with_hook(notify, robust))
    with pytest.raises(error):
        alice.post()
    record = Record.objects.get()
    assert (record.state, error.__name__ in record.failure) == (FAILED[mode], True)
    (logged,) = (line.message for line in caplog.records if line.levelname == "ERROR")
    assert error.__name__ in logged
    assert str(record.command_id) in logged
    assert replayed(alice.post()) == (mode == "receipt")


def test_a_client_that_hangs_up_during_an_async_hook(mode, serve, alice):
    async def hang_up():
        headers = {**alice.headers, "Idempotency-Key": KEY, "Host": "testserver"}
        scope = {"type": "http", "method": "POST", "path": "/x/"}
        scope["headers"] = [
            (name.lower().encode(), text.encode()) for name, text in headers.items()
        ]
        client = ApplicationCommunicator(ASGIHandler(), scope)
        await client.send_input({"type": "http.request"})
        await asyncio.wait_for(in_hook.wait(), PATIENCE)
        await client.send_input({"type": "http.disconnect"})
        with suppress(asyncio.CancelledError):
            await client.wait(PATIENCE)

    async def notify():
        in_hook.set()
        await asyncio.sleep(PATIENCE)

    in_hook = asyncio.Event()
    serve(with_hook(lambda: async_to_sync(notify)(), robust=False))
    asyncio.run(hang_up())
    wait_until(Record.objects.exclude(state="running").exists, "the handler to end")
    record = Record.objects.get()
    assert (record.state, "CancelledError" in record.failure) == (FAILED[mode], True)
