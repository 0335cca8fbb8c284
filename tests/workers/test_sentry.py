"""The runbook's recipe, against a stand-in for Sentry on loopback."""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sentry_sdk.envelope import Envelope

from tests.support.servers import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.any_database]

CARD = 411111111


class Ingest(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        assert self.headers["Content-Encoding"] == "gzip"
        event = Envelope.deserialize(gzip.decompress(body)).get_event()
        if event:
            self.server.events.append(event)
        self.send_response(200)
        self.end_headers()


@pytest.fixture(scope="module")
def shared_project(new_project):
    with new_project() as project:
        yield project


@pytest.fixture
def sentry():
    with ThreadingHTTPServer(("127.0.0.1", 0), Ingest) as server:
        server.events = []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def event_of(project, sentry, mishap):
    """The worker is stopped just as the call fails, which must not cost the event."""
    met = project.plan(mishap, "before_write")
    project.web("queue", "pay", [CARD])
    dsn = f"http://key@127.0.0.1:{sentry.server_port}/1"
    with project.manage("idempotency_worker", SENTRY_DSN=dsn) as worker:
        wait_until(met.exists, "the mishap", seconds=15)
        worker.process.terminate()
        assert worker.process.wait(30) == 0
    [event] = sentry.events
    assert str(CARD) not in str(event)
    return event


def test_an_exception_arrives_with_its_traceback(project, sentry):
    [exception] = event_of(project, sentry, "decline")["exception"]["values"]
    assert exception["value"] == "No such PaymentMethod"
    assert "pay" in [frame["function"] for frame in exception["stacktrace"]["frames"]]


def test_a_death_arrives_with_its_cause(project, sentry):
    assert "SIGKILL" in event_of(project, sentry, "die")["message"]
