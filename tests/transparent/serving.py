"""Serves a stack through Django's test client, and records all that each request did."""

import gzip
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock
from uuid import uuid4

from django.db import connections
from django.test import Client, override_settings
from rest_framework.settings import api_settings

from tests.app.models import Entry

from . import trace
from .adapters import build_urlconf
from .layers import LAYERS
from .project import Project

GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class Answer:
    status: int
    body: bytes
    headers: dict
    cookies: dict
    # The exception that reached Django, by name.
    error: str | None
    # The tenant that the thread's next request would find.
    tenant: str | None
    rows: list
    events: list

    def events_at(self, *places):
        return [event for event in self.events if event.place in places]

    @property
    def reached_handler(self):
        return bool(self.events_at(trace.Place.HANDLER))


def project_of(stack):
    project = Project(stack)
    for name in stack.layers:
        LAYERS[name].apply(project)
    return project


@contextmanager
def serving(project, *, placement):
    """Gives a function that sends a request. Each answer's events begin with the class hooks."""
    trace.events.clear()
    urlconf = build_urlconf(project, placement=placement)
    class_hooks = list(trace.events)
    with (
        override_settings(ROOT_URLCONF=urlconf, MIDDLEWARE=project.middleware),
        mock.patch.object(api_settings, "EXCEPTION_HANDLER", project.exception_handler),
        mock.patch.dict(connections.settings["default"], ATOMIC_REQUESTS=project.stack.is_atomic),
    ):
        yield partial(_send, project, class_hooks)


def serve_unprotected(project):
    with serving(project, placement=None) as send:
        return send(key=None)


def new_key():
    return str(uuid4())


def _send(project, class_hooks, *, key):
    trace.events[:] = class_hooks
    trace.current.tenant = None
    headers = {"Accept-Encoding": "gzip"}
    if key:
        headers["Idempotency-Key"] = key
    response = Client(raise_request_exception=False).post(
        "/x/7/",
        project.body,
        content_type=project.content_type,
        headers=headers,
    )
    return Answer(
        status=response.status_code,
        body=_body(response),
        headers=_headers(response),
        cookies={name: cookie.OutputString() for name, cookie in response.cookies.items()},
        error=response.exc_info[0].__name__ if response.exc_info else None,
        tenant=trace.current.tenant,
        rows=_take_rows(),
        events=list(trace.events),
    )


def _body(response):
    # Django pads each compressed body with random bytes.
    if response.content.startswith(GZIP_MAGIC):
        return gzip.decompress(response.content)
    return response.content


def _headers(response):
    headers = {name.lower(): value for name, value in response.items()}
    if "content-length" in headers:
        is_right = int(headers["content-length"]) == len(response.content)
        headers["content-length"] = "right" if is_right else "wrong"
    if "expires" in headers:
        headers["expires"] = "the present second"
    return headers


def _take_rows():
    rows = sorted(Entry.objects.values_list("owner", flat=True))
    with connections["default"].cursor() as cursor:
        cursor.execute(f"DELETE FROM {Entry._meta.db_table}")
    return rows
