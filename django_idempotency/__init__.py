"""Makes a retried API write happen once."""

# Django imports this before its apps are ready, and a settings module may import it too,
# so nothing reachable from here may import models or DRF's views at import time.
from . import presets, scopes
from ._core.context import IdempotencyContext
from ._decorators import idempotency_exempt, idempotent
from ._dialect import Dialect, Refusal
from ._keys import KeyFormat
from ._mixin import IdempotentMixin
from ._policy import Policy

__all__ = [
    "Dialect",
    "IdempotencyContext",
    "IdempotentMixin",
    "KeyFormat",
    "Policy",
    "Refusal",
    "idempotency_exempt",
    "idempotent",
    "presets",
    "scopes",
]
