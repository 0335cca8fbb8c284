"""A protected endpoint and its caller, as most tests need them."""

import json
from datetime import timedelta

from django.db import OperationalError, connection, connections
from django.db.models import F
from django.test import Client
from rest_framework import serializers, viewsets
from rest_framework.response import Response

from django_idempotency._engine import format_1
from django_idempotency._views.drf_bodies import Fingerprinter
from django_idempotency.models import Record
from tests.app.models import Entry

KEY = "7c9e6679-7425-40de-944b-e07fc1f90ae7"
OTHER_KEY = "b2a756b8-b776-4fd1-9af3-ba4e60f115f3"


class Caller:
    def __init__(self, authorization=None, *, key_header="Idempotency-Key", **client_options):
        self.headers = {"Authorization": authorization} if authorization else {}
        self.key_header = key_header
        self.client_options = {"raise_request_exception": False, **client_options}

    def send(self, method, path, body=None, *, key=KEY, headers=(), content_type=None, **extra):
        """A body that is not text or bytes goes as JSON."""
        body = {"amount": 10} if body is None else body
        return Client(**self.client_options).generic(
            method,
            path,
            body if isinstance(body, str | bytes) else json.dumps(body),
            content_type=content_type or "application/json",
            headers={
                **self.headers,
                **({} if key is None else {self.key_header: key}),
                **dict(headers),
            },
            **extra,
        )

    def post(self, body=None, *, path="/x/", **options):
        return self.send("POST", path, body, **options)


class Handler:
    """Counts its runs. A test swaps `act` to change what the next run does."""

    def __init__(self, act):
        self.act = act
        self.runs = 0

    def __call__(self, request):
        self.runs += 1
        return self.act(request)


def create(request):
    return Response({"id": Entry.objects.create().pk}, status=201)


def write_then(ending):
    """A handler that writes, and then raises an exception, or ends as a function does."""

    def act(request):
        Entry.objects.create()
        if isinstance(ending, BaseException):
            raise ending
        return ending(request)

    return act


class EntrySerializer(serializers.ModelSerializer):
    class Meta:
        model = Entry
        fields = ["id", "amount"]


class Entries(viewsets.ModelViewSet):
    queryset = Entry.objects.all()
    serializer_class = EntrySerializer


def replayed(response):
    return response.get("Idempotent-Replay") == "true"


def refusal(response):
    return response.status_code, response.json()["code"].removeprefix("idempotency_")


def fail_next_commit(alias="default"):
    def fail():
        del connections[alias].commit
        raise OperationalError

    connections[alias].commit = fail


def let_time_pass(using="default", **duration):
    """The database's clock cannot be moved, so the records move into the past instead."""
    columns = ("created_at", "abandon_at", "resume_until", "completed_at", "expires_at")
    Record.objects.using(using).update(**{c: F(c) - timedelta(**duration) for c in columns})


def leave_as_format_1(**columns):
    """Every record is then one that an old version stored before this process began."""
    Record.objects.update(schema_name=None, **columns)
    format_1.forget_traces()


def returning(status, data=None):
    return lambda request: Response(data or {"status": status}, status=status)


def failing_claims(error):
    def wrapper(execute, sql, *args):
        if ("INSERT" in sql or "advisory" in sql) and "idempotency_record" in sql:
            raise error
        return execute(sql, *args)

    return connection.execute_wrapper(wrapper)


def fingerprint(request, custom):
    return Fingerprinter(request).fingerprint(custom and (lambda: custom(request))).raw
