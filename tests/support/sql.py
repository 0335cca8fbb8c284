"""Steps between a request and its SQL, without changing which SQL it sends."""

from contextlib import contextmanager
from unittest import mock

from django.db import connection

from django_idempotency import _internals


def as_if_unwrapped():
    """An `execute_wrapper` parts the claim from its BEGIN, and most projects have none."""
    owes_plain_begin = _internals.owes_plain_begin

    def ignoring_wrappers(database, cursor):
        with mock.patch.object(database, "execute_wrappers", []):
            return owes_plain_begin(database, cursor)

    return mock.patch.object(_internals, "owes_plain_begin", ignoring_wrappers)


@contextmanager
def intercepted(wrapper):
    with as_if_unwrapped(), connection.execute_wrapper(wrapper):
        yield
