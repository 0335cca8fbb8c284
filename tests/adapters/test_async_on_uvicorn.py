"""Async handlers on a real server. A socket holds each handler until the test hangs up on it."""

import json
import socket
from http.client import HTTPConnection

import pytest
import requests
from django.db import connection

from django_idempotency._engine.duplicates import _MOST_WAITERS
from tests.app.models import Entry
from tests.support.api import KEY
from tests.support.concurrency import PATIENCE
from tests.support.servers import Uvicorn, wait_until

HEADERS = {"Idempotency-Key": KEY, "Content-Type": "application/json"}
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("framework", ["django", "ninja", "adrf"])]


@pytest.fixture(scope="module")
def uvicorn(django_db_setup):
    environment = {"DJANGO_SETTINGS_MODULE": "tests.settings"}
    with Uvicorn("tests.support.served_async:application", environment) as server:
        yield server


@pytest.fixture
def gate():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        yield server


@pytest.fixture
def send(uvicorn, gate, framework, mode):
    """Sends a request without waiting for its response. Afterwards no connection may be open."""

    def start():
        client = HTTPConnection("127.0.0.1", uvicorn.port, timeout=PATIENCE)
        clients.append(client)
        body = json.dumps({"port": gate.getsockname()[1]})
        client.request("POST", f"/{framework}/{mode}/", body, HEADERS)
        return client

    clients = []
    yield start
    for client in clients:
        client.close()
    wait_until(lambda: get(uvicorn, "status")["connections"] == 0, "the connections to close")


def get(uvicorn, name):
    return requests.get(f"{uvicorn.url}/{name}/", timeout=PATIENCE).json()


def wait_for_waiters(uvicorn):
    """As many as may wait for one key. Any more are told to retry."""
    wait_until(lambda: get(uvicorn, "status")["waiting"] == _MOST_WAITERS, "the duplicates to wait")


def answer(client):
    response = client.getresponse()
    return response.status, json.loads(response.read()), response.getheader("Idempotent-Replay")


def test_fifty_duplicates_make_one_effect(mode, send, gate, uvicorn):
    clients = [send() for _ in range(50)]
    with gate.accept()[0]:
        if mode == "reservation" or connection.vendor != "sqlite":  # There they wait on its lock.
            wait_for_waiters(uvicorn)
    answers = [answer(client) for client in clients]
    assert [status for status, _, replay in answers if status != 503 and not replay] == [201]
    assert {body["id"] for status, body, _ in answers if status == 201} == {Entry.objects.get().pk}
    assert sum(status == 201 for status, _, _ in answers) > _MOST_WAITERS


def test_a_client_that_disconnects_and_retries_makes_no_second_effect(send, gate, uvicorn):
    impatient = send()
    handler, _ = gate.accept()
    impatient.close()
    get(uvicorn, "status")  # Once it has answered someone else, it has seen the disconnection.
    retry = send()
    handler.close()
    status, body, replay = answer(retry)
    assert (status, body["id"], replay) == (201, Entry.objects.get().pk, "true")


def test_an_unprotected_view_answers_while_duplicates_wait(mode, request, send, gate, uvicorn):
    if mode == "receipt":
        request.getfixturevalue("row_locks")
    first = send()
    with gate.accept()[0]:
        duplicates = [send() for _ in range(_MOST_WAITERS)]
        wait_for_waiters(uvicorn)
        assert get(uvicorn, "count") == {"entries": 0 if mode == "receipt" else 1}
    assert answer(first)[::2] == (201, None)
    assert {answer(client)[::2] for client in duplicates} == {(201, "true")}
