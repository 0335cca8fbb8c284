"""Applies protection once, however decorated methods and views call one another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from inspect import unwrap
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from .._core.events import logger
from .._db.transactions import Block
from .._http.atomic_requests import request_blocks, take_request_blocks
from .._http.attempts import attempt_of
from .._http.headers import header
from .._http.policy import Policy
from .drf.views import is_anonymous
from .frameworks import work_class
from .marks import ROUTE_POLICY, FunctionView, Mark, handler_marks, policy_for

_GUARD = "_idempotency_guard"
_RUNNING = "_idempotency_running_functions"


class Guard:
    """Stands before the handlers of one instance of a view."""

    def __init__(self, view: Any, request: Any) -> None:
        self.view = view
        self.blocks: dict[str, Block] = {}
        # While a handler runs: the marks that its policy was made from.
        self._applied: Sequence[Mark] | None = None
        self.attempt = attempt_of(getattr(request, "_request", request))

    @staticmethod
    def has_begun(view: Any) -> bool:
        return _GUARD in view.__dict__

    @classmethod
    def of(cls, view: Any, request: Any) -> Guard:
        if not cls.has_begun(view):
            setattr(view, _GUARD, cls(view, request))
        return getattr(view, _GUARD)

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
        if not marks and hasattr(self.view, ROUTE_POLICY) and is_anonymous(request):
            _log_ignored_key(request, policy, self.attempt.request_id)
            return handler()
        from .._http.work import CoveredWork  # It imports the models.

        if outer := self.attempt.rules:
            return CoveredWork(handler).respond(request, policy, self.attempt, outer)
        if self.attempt.claim:
            raise ImproperlyConfigured(
                f"{getattr(self.view, '__name__', type(self.view).__name__)} is the second "
                "idempotent call of one request, but a key covers one call. "
                "Decorate the method that calls them, or its class."
            )
        work = work_class(self.view)(self.view, request, handler, policy, self.attempt, blocks)
        if not policy._leaves_alone(work.http_request):
            return work.respond()
        work.announce_missing_key()
        return work.pass_through()


def _log_ignored_key(request: Any, policy: Policy, request_id: str) -> None:
    if (name := policy.dialect.key_header) and header(request, name) is not None:
        logger.warning(
            "an idempotency key was ignored, because protect() lets anonymous writes pass: "
            "view=%s request_id=%s",
            getattr(request.resolver_match, "view_name", ""),
            request_id,
        )


@contextmanager
def guarding(view: Any, request: Any) -> Iterator[Guard]:
    """The guard for a decorated handler's call.

    A function view has no `dispatch`, so its outermost decorator does that part: it opens the
    request's transactions, and makes the guard that any further decorators share.
    """
    if not isinstance(view, FunctionView):
        yield Guard.of(view, request)
        return
    running, function = vars(request).setdefault(_RUNNING, {}), unwrap(view.function)
    if function in running:
        yield running[function]
        return
    running[function] = guard = Guard.of(view, request)
    try:
        with request_blocks(view.function, request):
            guard.blocks = take_request_blocks(request, partial(policy_for, view, request.method))
            yield guard
    finally:
        del running[function]
