"""The examples of the pages on security, metrics and `status_of`."""

import subprocess
import sys
from bisect import bisect
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import User
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import REGISTRY

from django_idempotency import reconciliation, signals
from django_idempotency._engine import attempt
from django_idempotency.models import Record
from tests.support.api import KEY, create, refusal, replayed
from tests.support.checkout import fail, resumable
from tests.support.encryption import SECRET, stored, tell_secret
from tests.support.manual import examples

pytestmark = pytest.mark.any_database

SERIES = {
    ("completed", "tests.conftest.X", "reservation", ""): 1,
    ("replayed", "tests.conftest.X", "reservation", ""): 2,
    ("refused", "tests.conftest.X", "reservation", "idempotency_conflict"): 1,
    ("became_indeterminate", "tests.conftest.X", "reservation", ""): 1,
    ("completed", "checkout", "receipt", ""): 3,
    ("completed", "checkout", "resumable", ""): 1,
}
LABELS = ("outcome", "view", "mode", "code")


def example(page, name):
    (code,) = [code for code in examples(f"docs/{page}.md") if name in code]
    exec(code, names := {"__name__": "manual"})
    return names


@pytest.fixture
def traffic(serve, alice, monkeypatch):
    """Gives the series above. What a recipe connects is disconnected afterwards."""
    for name in {labels[0] for labels in SERIES}:
        signal = getattr(signals, name)
        monkeypatch.setattr(signal, "receivers", list(signal.receivers))
        monkeypatch.setattr(signal, "sender_receivers_cache", {})

    def send():
        handler = serve()
        for amount in (10, 10, 10, 11):
            alice.post({"amount": amount})
        handler.act = lambda request: fail()
        alice.post(key="another")
        resumable(lambda op: [op.step(f"item-{n}", int, mode="receipt") for n in range(3)])()

    return send


def test_prometheus(traffic):
    names, stuck = example("runbook", "prometheus"), "idempotency_indeterminate_total"
    before = REGISTRY.get_sample_value(stuck)
    traffic()
    samples, after = names["SECONDS"].collect()[0].samples, REGISTRY.get_sample_value(stuck)
    REGISTRY.unregister(names["SECONDS"])
    REGISTRY.unregister(names["STUCK"])
    assert (before, after) == (0, 1)  # increase() needs the zero.
    counts = [each for each in samples if each.name == "idempotency_seconds_count"]
    assert {tuple(map(each.labels.get, LABELS)): each.value for each in counts} == SERIES
    assert all(each.value > 0 for each in samples if each.name == "idempotency_seconds_sum")


def test_opentelemetry(traffic, monkeypatch):
    reader = InMemoryMetricReader()
    monkeypatch.setattr(metrics, "get_meter", MeterProvider(metric_readers=[reader]).get_meter)
    observe = example("runbook", "opentelemetry")["observe"]
    for outcome in {labels[0] for labels in SERIES}:
        getattr(signals, outcome).connect(partial(observe, outcome), weak=False)
    traffic()
    [metric] = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    points = metric.data.data_points
    assert {tuple(map(each.attributes.get, LABELS)): each.count for each in points} == SERIES
    assert all(each.sum > 0 for each in points)
    assert len({bisect(points[0].explicit_bounds, seconds) for seconds in (0.002, 0.2, 2)}) == 3


def test_a_duration_includes_the_handler(serve, alice, mode, events, monkeypatch):
    def take_an_hour(request):
        now = attempt.time.perf_counter() + 3600
        monkeypatch.setattr(attempt, "time", SimpleNamespace(perf_counter=lambda: now))
        return create(request)

    serve(take_an_hour)
    alice.post()
    reconciliation.erase_response(Record.objects.get(), note="Asked.")
    durations = {name: event.duration for name, event in events}
    assert timedelta(hours=1) < durations["completed"] < timedelta(hours=2)
    assert durations["reconciled"] is None


def test_making_and_setting_a_key(serve, alice, use_keys, monkeypatch):
    [command] = [
        line for line in "".join(examples("docs/security.md", "sh")).splitlines() if " -c " in line
    ]
    key = subprocess.check_output([sys.executable, "-c", command.split('"')[1]], text=True)
    monkeypatch.setenv("IDEMPOTENCY_ENCRYPTION_KEYS", key)
    use_keys(*example("security", "os.environ")["IDEMPOTENCY_ENCRYPTION_KEYS"])
    serve(tell_secret)
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]
    assert SECRET not in stored()


def test_not_storing(serve, alice):
    serve(mode="receipt", store_response=False)
    alice.post()
    assert refusal(alice.post()) == (410, "response_gone")


def test_forgetting_a_user(make_stuck, alice):
    forget, stuck = example("security", "def forget")["forget"], make_stuck()
    assert (forget(alice.user, 12).unresolved, User.objects.count()) == (1, 1)
    reconciliation.release(stuck, note="Not paid.")
    assert (forget(alice.user, 12).unresolved, User.objects.count()) == (0, 0)
    assert "alice" not in stored()


def test_the_status_view(serve, mount, alice):
    serve()
    mount(example("clients", "key_status")["key_status"], "keys/<key>/")
    assert alice.send("GET", f"/keys/{KEY}/").json() == {"state": "unknown"}
    alice.post()
    expected = {"state": "completed", "status": 201, "id": str(Record.objects.get().command_id)}
    assert alice.send("GET", f"/keys/{KEY}/").json() == expected
