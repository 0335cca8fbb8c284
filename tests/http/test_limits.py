"""Extreme input, in a process that is killed if it takes too much memory or processor time."""

import resource
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
import rest_framework
from django.utils.version import get_version_tuple
from rest_framework.parsers import FileUploadParser
from rest_framework.response import Response

from django_idempotency import idempotent
from django_idempotency.models import Record
from tests.support.api import Entries, refusal, replayed
from tests.support.concurrency import PATIENCE, fork, start_process

pytestmark = [
    pytest.mark.any_database,
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits"),
]
MB = 1_000_000


def capped(function, cpu_seconds, memory=150 * MB):
    """The function's result, and how far it raised the process's peak memory."""

    def run():
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + memory,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds,) * 2)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        result = function()
        results.put((result, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024))

    results = fork.SimpleQueue()
    process = start_process(run)
    process.join(PATIENCE * 2)
    assert process.exitcode == 0
    return results.get()


@pytest.mark.parametrize("content_type", ["multipart/form-data; boundary=b", "application/json"])
@pytest.mark.slow
def test_a_200_mb_upload_adds_under_20_mb(serve, alice, content_type):
    is_multipart = content_type.startswith("multipart")
    view = {} if is_multipart else {"parser_classes": [FileUploadParser]}
    serve(lambda request: Response(request.FILES["file"].size), view=view)

    def upload_twice():
        with tempfile.TemporaryFile() as body:
            if is_multipart:
                body.write(
                    b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'
                )
            body.seek(200 * MB - 1, 1)
            body.write(b"x\r\n--b--\r\n" if is_multipart else b"x")
            stream = {"wsgi.input": body, "CONTENT_LENGTH": str(body.tell())}
            answers = []
            for _ in range(2):
                body.seek(0)
                name = {"Content-Disposition": "attachment; filename=f"}
                response = alice.post(content_type=content_type, headers=name, **stream)
                answers.append((response.json(), replayed(response)))
            return answers

    alice.post(key="warm-up")
    answers, memory = capped(upload_twice, cpu_seconds=60)
    print(f"{memory / MB:.1f} MB")
    assert answers == [(200 * MB, False), (200 * MB, True)]
    assert memory < 20 * MB


@pytest.mark.parametrize(
    "body",
    [
        '{"amount": ' + "7" * MB + "}",
        '{"amount": 1e' + "9" * MB + "}",
    ],
    ids=["a million digits", "a huge exponent"],
)
@pytest.mark.parametrize("parses", [True, False])
def test_extreme_json_gets_the_unprotected_views_answer(mode, policy, mount, alice, body, parses):
    plain = type("Plain", (Entries,), {} if parses else {"create": lambda *args: Response()})
    mount(plain, "plain/")
    mount(idempotent(policy)(type("View", (plain,), {})))
    (expected, found), _ = capped(
        lambda: [alice.post(body, path=path).status_code for path in ("/plain/", "/x/")], 5
    )
    assert found == expected
    assert parses or found == 200


def test_json_a_million_deep_is_refused_unclaimed(mode, serve, alice):
    serve(lambda request: Response(len(request.data)))
    assert capped(lambda: alice.post("[" * MB + "]" * MB).status_code, 5)[0] == 400
    assert not Record.objects.exists()


@pytest.mark.parametrize("first", ["0", "-0"], ids=["the quick way", "value by value"])
@pytest.mark.slow
def test_10_mb_of_a_type_that_the_handler_refuses_or_ignores(serve, alice, first):
    serve(lambda request: Response(request.data if request.GET else None))
    post = partial(alice.post, f"[{first}{',0' * 5 * MB}]", content_type="application/vnd.x+json")

    def statuses():
        return [post(path="/x/?parse=1").status_code, post(key="ignored").status_code]

    assert capped(statuses, cpu_seconds=30, memory=200 * MB)[0] == [415, 200]


def test_a_64_kb_key_is_refused(serve, alice):
    serve()
    assert capped(lambda: refusal(alice.post(key="k" * 65_536)), 5)[0] == (400, "key_invalid")


@pytest.mark.skipif(
    get_version_tuple(rest_framework.VERSION) < (3, 17, 2), reason="this DRF has no limit for JSON"
)
def test_json_over_djangos_limit_is_refused_unread_and_unclaimed(serve, alice):
    serve()
    assert alice.post(CONTENT_LENGTH=str(10_000 * MB)).status_code == 400
    assert not Record.objects.exists()
