import json
import socket
from http.client import HTTPConnection

import pytest
import requests

from django_idempotency.models import Record
from tests.app.models import Entry
from tests.support.api import KEY
from tests.support.concurrency import PATIENCE
from tests.support.servers import Uvicorn, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def uvicorn(django_db_setup):
    environment = {"DJANGO_SETTINGS_MODULE": "tests.settings"}
    with Uvicorn("tests.support.served:application", environment) as server:
        yield server


def test_a_client_that_disconnects_mid_handler_gets_the_result_later(mode, uvicorn, alice):
    headers = {**alice.headers, "Idempotency-Key": KEY, "Content-Type": "application/json"}
    with socket.create_server(("127.0.0.1", 0)) as gate:
        gate.settimeout(PATIENCE)
        body = json.dumps({"port": gate.getsockname()[1]})
        impatient = HTTPConnection("127.0.0.1", uvicorn.port)
        impatient.request("POST", f"/{mode}/", body, headers)
        handler, _ = gate.accept()
        impatient.close()
        # Once the server has answered someone else, it has seen the disconnection.
        assert requests.get(f"{uvicorn.url}/nothing/", timeout=PATIENCE).status_code == 404
        handler.close()
    wait_until(Record.objects.filter(state="completed").exists, "the handler to end")
    retry = requests.post(f"{uvicorn.url}/{mode}/", body, headers=headers, timeout=PATIENCE)
    assert (retry.status_code, retry.headers["Idempotent-Replay"]) == (201, "true")
    assert retry.json()["id"] == Entry.objects.get().pk
    other = requests.post(f"{uvicorn.url}/{mode}/", "{}", headers=headers, timeout=PATIENCE)
    assert other.status_code == 409
