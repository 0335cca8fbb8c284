"""Checks that the protection got inside each decorated ninja operation."""

from collections.abc import Iterator
from typing import Any

from django.core.checks import CheckMessage

from .._adapters.marks import MARKS
from .._adapters.ninja import hooks
from .messages import error


def check_hooked(operation: Any) -> Iterator[CheckMessage]:
    marks = getattr(operation.view_func, MARKS, ())
    if not marks or marks[-1].exempt or hooks.is_hooked(operation):
        return
    if missing := hooks.missing_hooks():
        yield error(
            "E020",
            f"This version of django-ninja lacks {', '.join(missing)}, which protection needs.",
            "Go back to the version of django-ninja that you had, or upgrade django-idempotency.",
        )
    else:
        yield error(
            "E021",
            "django-ninja did not see @idempotent when it made the operation.",
            f"{hooks.PLACEMENT} If it is so, this version of django-ninja is not supported.",
        )
