"""In a module of its own, since a task is found by its path, and needs its framework to import."""

from importlib import import_module

from django import VERSION

from ._calls import sweeping

_tasks = import_module("django.tasks" if VERSION >= (6, 0) else "django_tasks")


@_tasks.task  # type: ignore[untyped-decorator]
def run_call(call_id: str) -> None:
    sweeping.serve_by_id(call_id)
