"""Makes a retried API write happen once."""

# Django imports this before its apps are ready, and a settings module may import it too,
# so nothing reachable from here may import models or DRF's views at import time.
from . import _moved, exceptions, presets, scopes  # noqa: F401
from ._adapters.classes import IdempotentMixin
from ._adapters.decorators import idempotency_exempt, idempotent
from ._adapters.functions import once
from ._adapters.status import status_of
from ._adapters.urlpatterns import protect
from ._core.context import IdempotencyContext, current
from ._http.dialect import Dialect, Refusal
from ._http.keys import KeyFormat
from ._http.policy import Policy

__all__ = [
    "Dialect",
    "IdempotencyContext",
    "IdempotentMixin",
    "KeyFormat",
    "Policy",
    "Refusal",
    "current",
    "exceptions",
    "idempotency_exempt",
    "idempotent",
    "once",
    "presets",
    "protect",
    "scopes",
    "status_of",
]
