"""Applies protection once, however decorated methods and views call one another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from .._core.context import Attempt, IdempotencyContext
from .._db.transactions import Block
from .marks import Mark, handler_marks, policy_for

_VISIT = "_idempotency_visit"


class Visit:
    """One view instance's part in a request."""

    def __init__(self, view: Any, request: Any) -> None:
        self.view = view
        self.blocks: dict[str, Block] = {}
        # While a handler runs: the marks that its policy was made from.
        self._applied: Sequence[Mark] | None = None
        attempt = getattr(request, "_idempotency_attempt", None)
        # A test may give one unrouted request to a view twice. That is a retry.
        if attempt is None or not (attempt.holding or request.resolver_match):
            attempt = request._idempotency_attempt = Attempt.of(request)
            request.idempotency = IdempotencyContext(attempt)
        self.attempt: Attempt = attempt

    @staticmethod
    def has_begun(view: Any) -> bool:
        return _VISIT in view.__dict__

    @classmethod
    def of(cls, view: Any, request: Any) -> Visit:
        if not cls.has_begun(view):
            setattr(view, _VISIT, cls(view, request))
        return getattr(view, _VISIT)

    def call(self, request: Any, handler: Callable[[], Any], own_marks: Sequence[Mark] = ()) -> Any:
        outer = self._applied
        marks: Sequence[Mark]
        if outer is None:
            found = handler_marks(self.view, request.method)
            marks = found if set(own_marks) <= set(found) else own_marks
        elif set(own_marks) <= set(outer) or (outer and outer[-1].exempt):
            return handler()
        else:
            marks = own_marks
        # Only the outermost call may end the request's transactions: it has all that is in them.
        blocks, self.blocks = self.blocks, {}
        self._applied = [*(outer or ()), *marks]
        try:
            return self._call_under(marks, request, handler, blocks)
        finally:
            self._applied = outer

    def _call_under(
        self,
        marks: Sequence[Mark],
        request: Any,
        handler: Callable[[], Any],
        blocks: dict[str, Block],
    ) -> Any:
        if (policy := policy_for(self.view, request.method, marks)) is None:
            return handler()
        from .._http import work  # Imports the models.

        if self.attempt.holding:
            return work.run_nested(request, handler, policy, self.attempt)
        if self.attempt.claim:
            raise ImproperlyConfigured(
                f"{type(self.view).__name__} is the second idempotent call of one request, but a "
                "key covers one call. Decorate the method that calls them, or its class."
            )
        return work.protect(self.view, request, handler, policy, self.attempt, blocks)
