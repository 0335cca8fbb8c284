"""Checks that an async view's requests can be kept apart."""

from collections.abc import Iterator
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.checks import CheckMessage

from .._http.threads import UnsafeAsgiref
from .messages import error


def check_asgiref(callback: Any) -> Iterator[CheckMessage]:
    if iscoroutinefunction(callback) and UnsafeAsgiref.is_installed():
        yield error("E022", UnsafeAsgiref.problem, UnsafeAsgiref.fix)
