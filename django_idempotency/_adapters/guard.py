"""Applies protection once, however decorated methods and views call one another."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from inspect import iscoroutine, unwrap
from typing import TYPE_CHECKING, Any

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured

from .. import signals
from .._core.context import as_current
from .._core.events import logger
from .._db.transactions import Block
from .._http.atomic_requests import atomic_request_aliases, request_blocks, take_request_blocks
from .._http.attempts import attempt_of
from .._http.headers import header
from .._http.policy import Policy
from .._http.threads import in_own_thread, run_handler
from .django.users import load_user
from .drf.views import is_anonymous
from .frameworks import function_blocks, opens_own_blocks, work_class
from .marks import MARKS, ROUTE_POLICY, FunctionView, Mark, handler_marks, policy_for

if TYPE_CHECKING:
    from .._http.work import ViewWork

_GUARD = "_idempotency_guard"
_RUNNING = "_idempotency_running_functions"
# For each guard whose handler has called this code: the marks that its policy was made from.
_applied: ContextVar[dict[Guard, Sequence[Mark]]] = ContextVar("applied")


class Guard:
    """Stands before the handlers of one instance of a view."""

    def __init__(self, view: Any, request: Any) -> None:
        self.view = view
        self.blocks: dict[str, Block] = {}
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
        with self._applying(request, own_marks) as (policy, blocks):
            return self._call_under(policy, request, handler, blocks) if policy else handler()

    async def acall(
        self, request: Any, handler: Callable[[], Awaitable[Any]], own_marks: Sequence[Mark] = ()
    ) -> Any:
        """A request that is not to be protected stays on the loop, as it would without us."""
        http_request = getattr(request, "_request", request)
        with self._applying(request, own_marks) as (policy, blocks):
            if policy is None:
                return await handler()
            if not self.attempt.claim and policy._leaves_alone(http_request):
                return await self._pass_through(policy, request, handler)

            def protect() -> Any:
                load_user(request)
                return self._call_under(policy, request, partial(run_handler, handler), blocks)

            return await in_own_thread(http_request, protect)

    @contextmanager
    def _applying(
        self, request: Any, own_marks: Sequence[Mark]
    ) -> Iterator[tuple[Policy | None, dict[str, Block]]]:
        """The policy for this call, if it needs one, and the transactions that it may end."""
        applied = _applied.get({})
        outer = applied.get(self)
        if outer is not None and _covers(outer, own_marks):
            yield None, {}
            return
        marks = self._outermost_marks(request, own_marks) if outer is None else own_marks
        policy = self._policy(request, marks)
        # Only the outermost call may end the request's transactions: it has all that is in them.
        blocks, self.blocks = self.blocks, {}
        token = _applied.set({**applied, self: [*(outer or ()), *marks]})
        try:
            with as_current(request.idempotency):
                yield policy, blocks
        finally:
            _applied.reset(token)

    def _outermost_marks(self, request: Any, own_marks: Sequence[Mark]) -> Sequence[Mark]:
        """Those on the way to the request's handler, unless this method is off that way."""
        found = handler_marks(self.view, request.method)
        return found if set(own_marks) <= set(found) else own_marks

    def _policy(self, request: Any, marks: Sequence[Mark]) -> Policy | None:
        policy = policy_for(self.view, request.method, marks)
        if policy and not marks and hasattr(self.view, ROUTE_POLICY) and is_anonymous(request):
            _log_ignored_key(request, policy, self.attempt.request_id)
            return None
        return policy

    def _call_under(
        self, policy: Policy, request: Any, handler: Callable[[], Any], blocks: dict[str, Block]
    ) -> Any:
        handler = partial(_to_its_end, handler)
        if outer := self.attempt.rules:
            from .._http.work import CoveredWork  # It imports the models.

            return CoveredWork(handler).respond(request, policy, self.attempt, outer)
        if self.attempt.claim:
            raise ImproperlyConfigured(
                f"{getattr(self.view, '__name__', type(self.view).__name__)} is the second "
                "idempotent call of one request, but a key covers one call. "
                "Decorate the method that calls them, or its class."
            )
        work = self._work(policy, request, handler, blocks)
        if not policy._leaves_alone(work.http_request):
            return work.respond()
        work.announce_missing_key()
        return work.pass_through()

    async def _pass_through(
        self, policy: Policy, request: Any, handler: Callable[[], Awaitable[Any]]
    ) -> Any:
        ending: Future[Any] = Future()
        work = self._work(policy, request, ending.result, {})
        if signals.key_missing.has_listeners(signals.Event):  # Else spare the trip to a thread.
            await sync_to_async(work.announce_missing_key)()
        try:
            ending.set_result(await handler())
        except Exception as error:
            ending.set_exception(error)
        return work.pass_through()

    def _work(
        self, policy: Policy, request: Any, handler: Callable[[], Any], blocks: dict[str, Block]
    ) -> ViewWork:
        cls = work_class(self.view, request)
        return cls(self.view, request, handler, policy, self.attempt, blocks)


def _covers(outer: Sequence[Mark], own: Sequence[Mark]) -> bool:
    """Whether the calling handler has applied these marks already, or is exempt from any."""
    return set(own) <= set(outer) or (bool(outer) and outer[-1].exempt)


def _to_its_end(handler: Callable[[], Any]) -> Any:
    """Ninja would render a coroutine that never ran as a 204, and that would be stored."""
    if iscoroutine(result := handler()):
        result.close()
        raise ImproperlyConfigured(
            "An idempotent handler returned a coroutine, so its work has not run. Write each "
            "decorator between @idempotent and an async handler with async def, and await in it."
        )
    return result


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
        with _forgone_blocks(view, request):
            yield Guard.of(view, request)
        return
    running, function = vars(request).setdefault(_RUNNING, {}), unwrap(view.function)
    if function in running:
        yield running[function]
        return
    running[function] = guard = Guard.of(view, request)
    try:
        with function_blocks(view, request):
            guard.blocks = take_request_blocks(request, partial(policy_for, view, request.method))
            yield guard
    finally:
        del running[function]


def _forgone_blocks(view: Any, request: Any) -> AbstractContextManager[None]:
    """`wraps` can copy a function's takeover of ATOMIC_REQUESTS to a view that opens nothing."""
    routed: Any = getattr(request.resolver_match, "func", None)
    is_copy = hasattr(routed, MARKS) and getattr(routed, "cls", None) is type(view)
    if is_copy and not Guard.has_begun(view):
        return request_blocks(routed, request)
    return nullcontext()


async def acall_guarded(
    view: Any, request: Any, handler: Callable[[], Awaitable[Any]], marks: Sequence[Mark]
) -> Any:
    """`guarding` and `acall`. Transactions cannot be opened on the loop, so they take a thread."""

    def in_request_blocks() -> Any:
        with guarding(view, request) as guard:
            return run_handler(partial(guard.acall, request, handler, marks))

    if (
        isinstance(view, FunctionView)
        and unwrap(view.function) not in vars(request).get(_RUNNING, ())
        and atomic_request_aliases(view.function)
        and opens_own_blocks(request)
    ):
        return await in_own_thread(request, in_request_blocks)
    with guarding(view, request) as guard:
        return await guard.acall(request, handler, marks)
