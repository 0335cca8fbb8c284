"""A header that is sent twice, which servers join with a comma."""

from http.client import HTTPConnection

import pytest
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext
from rest_framework.permissions import AllowAny

from django_idempotency import Dialect, _ids, presets, scopes
from django_idempotency._engine import format_1
from django_idempotency.models import Record
from tests.support.api import (
    KEY,
    OTHER_KEY,
    Caller,
    leave_as_format_1,
    let_time_pass,
    refusal,
    replayed,
)
from tests.support.live import live_server

QUOTED = Dialect(quoted_key=True)
TENANT = scopes.per_header("X-Tenant")


@pytest.mark.parametrize("comma", [",", ", "])
@pytest.mark.parametrize("key", [KEY, "order-1", "a,b", "a, b", "k" * 255])
def test_one_value_repeated_is_that_value(mode, serve, alice, key, comma):
    handler = serve()
    sent = [comma.join([key] * times) for times in (2, 1, 3, 4)]
    assert [replayed(alice.post(key=each)) for each in sent] == [False, True, True, True]
    assert (handler.runs, Record.objects.get().key) == (1, key)


@pytest.mark.parametrize("twice", [f"{KEY}, {KEY.upper()}", f"{KEY},", f", {KEY}"])
def test_a_repeated_uuid_fits_a_format_and_serves_a_guest(serve, twice):
    serve(policy=presets.RECEIPT, view={"permission_classes": [AllowAny]})
    assert [replayed(Caller().post(key=key)) for key in (KEY, twice)] == [False, True]


def test_two_header_lines_over_http(serve, alice):
    serve()
    alice.post()
    with live_server() as url:
        client, body = HTTPConnection(url.removeprefix("http://")), b'{"amount": 10}'
        client.putrequest("POST", "/x/", skip_host=True)
        headers = {"Host": "testserver", "Content-Type": "application/json", **alice.headers}
        for line in (*headers.items(), *[("Idempotency-Key", KEY)] * 2):
            client.putheader(*line)
        client.putheader("Content-Length", len(body))
        client.endheaders(body)
        assert client.getresponse().getheader("Idempotent-Replay") == "true"
        client.close()


def test_two_uuids_are_refused(mode, serve, alice):
    handler = serve()
    response = alice.post(key=f"{KEY}, {OTHER_KEY}")
    assert (refusal(response), handler.runs) == ((400, "key_invalid"), 0)
    assert "Idempotency-Key header was sent more than once" in response.json()["detail"]


def test_an_empty_header_sent_twice_is_no_key_to_share(serve, alice):
    serve()
    assert refusal(alice.post(key=", ")) == (400, "key_invalid")


@pytest.mark.parametrize("key", ["a,b", "a,b,a", f"{KEY},2", "a,A"])
def test_any_other_comma_is_part_of_the_key(serve, alice, key):
    serve()
    alice.post(key=key)
    assert Record.objects.get().key == key


@pytest.mark.parametrize(
    ("sent", "key"),
    [
        ('"abc";v=1', "abc"),
        ('"abc"; a;b=?0;c="x;y,\\"z";d=:aGk=:;e=-1.5', "abc"),
        ('"abc","abc"', "abc"),
        ('"abc";v=1, "abc";v=2', "abc"),
        ('"abc", abc', "abc"),
        ('abc, "abc"', "abc"),
        ("abc, abc", "abc"),
        ('"a,b", "a,b"', "a,b"),
        ('"a,a"', "a,a"),
        ('","', ","),
        ("abc;v=1", "abc;v=1"),
    ],
)
def test_spellings_of_a_quoted_key(serve, alice, sent, key):
    serve(dialect=QUOTED)
    alice.post(key=sent)
    assert Record.objects.get().key == key
    assert replayed(alice.post(key=f'"{key}"'))


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ('"a", "b"', "more than once"),
        (f'"{KEY}", {OTHER_KEY}', "more than once"),
        ('"abc";', "not one quoted string"),
        ('"abc";v="1', "not one quoted string"),
        ('"abc"v=1', "not one quoted string"),
    ],
)
def test_bad_spellings_of_a_quoted_key(serve, alice, sent, cause):
    serve(dialect=QUOTED)
    response = alice.post(key=sent)
    assert refusal(response) == (400, "key_invalid")
    assert cause in response.json()["detail"]


@pytest.mark.parametrize("scope", [TENANT, scopes.combine(scopes.per_user, TENANT)])
def test_a_repeated_scope_header(mode, serve, alice, scope):
    handler = serve(scope=scope)
    responses = [alice.post(headers={"X-Tenant": each}) for each in ("a", "a,a", "a, a", "a,b")]
    assert list(map(replayed, responses)) == [False, True, True, False]
    mixed = alice.post(headers={"X-Tenant": f"{KEY},{OTHER_KEY}"})
    assert (refusal(mixed), handler.runs) == ((400, "key_invalid"), 2)
    assert "X-Tenant header was sent more than once" in mixed.json()["detail"]


@pytest.mark.parametrize(
    ("key", "tenant"),
    [
        (f"{KEY}, {KEY}", "a"),
        (f"{KEY},{OTHER_KEY}", "a"),
        (KEY, "a,a"),
        (KEY, f"{KEY},{OTHER_KEY}"),
        ("k,k", "a, a"),
    ],
)
def test_a_record_under_the_joined_text_replays(mode, atomic_requests, serve, alice, key, tenant):
    handler = serve(scope=lambda request: f"eu/{TENANT(request)}")
    first = alice.post(key="any", headers={"X-Tenant": "any"})
    joined = _ids.digest(f"eu/header:x-tenant:{tenant}", key)
    leave_as_format_1(key=key, digest=joined)
    retry = alice.post(key=key, headers={"X-Tenant": tenant})
    assert (replayed(retry), retry.content, handler.runs) == (True, first.content, 1)


def test_an_expired_record_under_the_joined_text_does_not_stand(serve, alice):
    serve(scope=scopes.shared("all"))
    alice.post()
    leave_as_format_1(digest=_ids.digest("shared:all", "k,k"))
    let_time_pass(days=2)
    assert [replayed(alice.post(key=key)) for key in ("k,k", "k")] == [False, True]


def test_only_a_table_with_old_records_is_searched_for_them(mode, serve, alice):
    def selects(key):
        with CaptureQueriesContext(connection) as captured:
            assert alice.post(key=key).status_code == 201
        ours = [query["sql"] for query in captured if "django_idempotency" in query["sql"]]
        # MySQL's claim begins with a locking read.
        return sum(sql.startswith("SELECT") and "FOR UPDATE" not in sql for sql in ours)

    serve(scope=scopes.per_user)
    assert [selects(key) for key in ("a", "b,c", "d,d")] == [0, 0, 0]
    leave_as_format_1()
    assert 1 <= selects("e") <= 7  # The first request of a process looks for a trace.
    look_ups = 1 if mode == "receipt" else 2  # A reservation may have been released.
    assert [selects(key) for key in ("f", "g,h", "i,i")] == [0, 0, look_ups]


def test_a_look_up_that_loses_its_connection_invites_a_retry(mode, serve, alice):
    def fail(execute, sql, *args):
        if Record._meta.db_table in sql:
            raise OperationalError
        return execute(sql, *args)

    handler = serve()
    with connection.execute_wrapper(fail):
        assert (refusal(alice.post(key="k,k")), handler.runs) == ((503, "unavailable"), 0)


def test_an_old_record_is_found_though_a_newer_one_seems_older(serve, alice):
    serve(scope=scopes.shared("all"))
    alice.post(key="new")
    alice.post(key="old")
    old = Record.objects.filter(key="old")
    old.update(digest=_ids.digest("shared:all", "k,k"), schema_name=None)
    format_1.forget_traces()
    assert replayed(alice.post(key="k,k"))
