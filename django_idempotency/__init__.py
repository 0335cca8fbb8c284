"""Makes a retried API write happen once."""

# Django imports this before its apps are ready, and a settings module may import it too,
# so nothing reachable from here may import models or DRF's views at import time.
from . import exceptions, presets, scopes
from ._engine.context import IdempotencyContext, current
from ._http.keys import KeyFormat
from ._http.policy import Policy
from ._http.refusals import Dialect, Refusal
from ._once import once
from ._views.decorators import IdempotentMixin, idempotency_exempt, idempotent
from ._views.routes import protect
from ._views.status import status_of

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
