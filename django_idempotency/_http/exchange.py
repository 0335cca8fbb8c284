"""One request to a protected view. The framework calls the handler, and we take two points:

    serve(call)   the view's edge: it sees the finished response, or the error
    claim()       after the view's checks: it enters the mode, or turns the request away

A request passes through these stages. In every one of them, the view's own hooks run as usual.

    CHECKING --there is nothing to protect--> UNPROTECTED
       |
       |--the mode is entered---------------> PROTECTED (see `protected_run.py`)
       |                                          | a transient error, or a refused step
       |                                          v
       '--the key is taken, or unusable-----> TURNED_AWAY --the hooks get the refusal--> REFUSED

A request that is still turned away at the edge has given its hooks only a stand-in, which is a
4xx. The edge then puts the replay, or the refusal, in its place.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from enum import Enum, auto
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponseBase

from .. import _settings, signals
from .._engine.attempt import Completed
from .._engine.context import running
from ..exceptions import Refused
from . import answers, atomic_requests, identity, refusals, threads
from .adapter import Adapter, Surroundings
from .protected_run import ProtectedRun

serving: ContextVar[Exchange | None] = ContextVar("serving", default=None)


class Stage(Enum):
    CHECKING = auto()
    UNPROTECTED = auto()
    PROTECTED = auto()
    TURNED_AWAY = auto()
    REFUSED = auto()


class TurnedAway(Exception):
    """Leaves the view's checks in place of the handler, as a denied permission does."""


class Exchange:
    # A decorator between the view and @idempotent may check access, so the claim comes after it.
    waits_for_handler = False

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.stage = Stage.CHECKING
        # The exchange of the view that has called this one, if any.
        self.outer = _exchange_of(adapter.http_request)
        # The exchange whose key covers this view too, because its handler has called it.
        self.key_owner = self.outer and self.outer._owner_of_key()
        self.attempt = identity.attempt_of(adapter.http_request, is_nested=bool(self.outer))
        self.transactions = atomic_requests.RequestTransactions()
        self.protected: ProtectedRun | None = None

    @property
    def has_claimed(self) -> bool:
        return self.stage is not Stage.CHECKING

    # The outer point

    def serve(self, call: Callable[[], Any]) -> Any:
        with self._as_current(), self._request_transactions():
            response = None
            with self._answering_refusal():
                response = self._call_view(call)
                if self.protected:
                    response = self.protected.finish(response)
            if self.stage is Stage.TURNED_AWAY:
                response = answers.in_place_of(response, self.adapter, self.attempt)
                self.transactions.repeat_rollback_of(response)
        return self._with_id_headers(response)

    async def aserve(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """A request that needs nothing of the database stays on the loop."""
        if not self._needs_thread():
            with self._as_current():
                return self._with_id_headers(await call())
        self.adapter.is_async = True
        self.adapter.is_on_loop = True
        serve = partial(self.serve, partial(threads.run_handler, call))
        return await threads.in_own_thread(self.adapter.http_request, serve)

    def run(self, handler: Callable[[], Any]) -> Any:
        """Both points, for a handler whose view's checks have run already."""

        def claim_and_call() -> Any:
            self.claim()
            return handler()

        return self.serve(claim_and_call)

    async def arun(self, handler: Callable[[], Awaitable[Any]]) -> Any:
        if not self._needs_thread():
            with self._as_current():
                await self.aclaim()
                return self._with_id_headers(await handler())

        def run() -> Any:
            threads.load_user(self.adapter.request)
            return self.run(partial(threads.run_handler, handler))

        self.adapter.is_async = True
        return await threads.in_own_thread(self.adapter.http_request, run)

    def _call_view(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except BaseException as error:
            if self.protected:
                self.protected.let_escape(error)
            raise

    @contextmanager
    def _as_current(self) -> Iterator[None]:
        exchange_token = serving.set(self)
        context_token = running.set(self.adapter.http_request.idempotency)
        try:
            if self.key_owner:
                with self.attempt.innermost.work.in_inner_view():
                    yield
            else:
                yield
        finally:
            serving.reset(exchange_token)
            running.reset(context_token)

    def _needs_thread(self) -> bool:
        """Whether an async request will use the database on our account."""
        if self.adapter.may_be_protected() or (self.adapter.policy and self.key_owner):
            return True
        return bool(self.adapter.atomic_aliases()) and self._is_in_djangos_place()

    def _request_transactions(self) -> AbstractContextManager[None]:
        """Those of ATOMIC_REQUESTS, if the mode may have to end them before Django would."""
        aliases = self.adapter.atomic_aliases()
        if not aliases:
            return nullcontext()
        if self._is_in_djangos_place():
            return self.transactions.opened(aliases)
        if self.key_owner:
            return self.transactions.opened_on_demand(aliases)
        if not self.adapter.may_be_protected():
            return nullcontext()
        if self._is_handler_of_outer():
            return self.transactions.adopted(aliases)
        if self.outer or not (self.adapter.routed and atomic_requests.are_opened_by_django()):
            return self.transactions.opened(aliases)  # Those of its caller are not ours to end.
        if self.adapter.surroundings is Surroundings.CALLER:
            return nullcontext()  # They are those of the routed view, which has called this one.
        return self.transactions.adopted(aliases)

    def _is_in_djangos_place(self) -> bool:
        return not self.outer and atomic_requests.is_taken_over(self.adapter.routed)

    def _is_handler_of_outer(self) -> bool:
        """Whether the outer exchange is only this view's `dispatch`, which leaves the key to us."""
        outer = self.outer
        if outer is None or outer.adapter.view is not self.adapter.view or outer.adapter.policy:
            return False
        if self.adapter.surroundings is Surroundings.CALLER:
            return False
        return outer._is_in_djangos_place() or atomic_requests.are_opened_by_django()

    def _with_id_headers(self, response: Any) -> Any:
        if self.has_claimed and not self.key_owner and isinstance(response, HttpResponseBase):
            answers.add_id_headers(response, self.id_headers(), self.adapter, self.attempt)
        return response

    def id_headers(self) -> dict[str, str]:
        was_turned_away = self.stage in (Stage.TURNED_AWAY, Stage.REFUSED)
        return answers.id_headers(self.adapter, self.attempt, was_turned_away=was_turned_away)

    # The inner point

    def claim(self) -> None:
        """Raises `TurnedAway` if the handler is not to run."""
        if self.has_claimed:
            self.require_still_protected()
            return
        if self.adapter.policy is None:
            return
        self.stage = Stage.UNPROTECTED
        self.adapter.require_no_fault()
        with self._answering_refusal():
            if self.key_owner:
                self.join_caller()
            else:
                self._claim_own_key()
        if self.stage is Stage.TURNED_AWAY:
            raise TurnedAway

    async def aclaim(self) -> None:
        if self.adapter.is_on_loop or signals.key_missing.has_listeners(signals.Event):
            await sync_to_async(self.claim)()
        else:
            self.claim()

    def require_still_protected(self) -> None:
        has_ended = self.protected and self.protected.has_ended
        if has_ended or self.stage in (Stage.TURNED_AWAY, Stage.REFUSED):
            raise ImproperlyConfigured(
                f"{self.adapter.view_name} reached its handler a second time, after the protection "
                "had ended. Try again inside the handler, or leave that to the client."
            )

    def join_caller(self) -> None:
        """The caller's key answers for this handler too."""
        policy = self.adapter.required_policy
        caller = self.attempt.innermost.operation
        callers_mode = caller.rules.mode if self.key_owner else None
        if callers_mode == "resumable" and policy.mode != "resumable":
            raise ImproperlyConfigured(
                f"Resumable code calls a handler with a {policy.mode}, which would run again when "
                "it resumes. Call it in a step of that mode."
            )
        alias = _settings.database(policy.using, self.adapter.request)
        if callers_mode == "receipt" and (policy.mode != "receipt" or alias != caller.alias):
            raise ImproperlyConfigured(
                "A handler with a receipt calls one whose effects its rollback cannot undo: a "
                "reservation, or a receipt in another database. Give the caller a reservation."
            )
        if callers_mode != "resumable":
            self.transactions.begin_inside_callers()
        if policy.mode == "receipt":
            self._begin_run().enter_without_key(alias)

    def _claim_own_key(self) -> None:
        with self.attempt.unavailable_if_transient():
            identity.identify(self.adapter, self.attempt)
        operation = self.attempt.operation
        if operation.has_key:
            self._begin_run().enter_with_key()
            return
        self._announce_missing_key()
        if operation.is_receipt:
            self._begin_run().enter_without_key(operation.alias)

    def _begin_run(self) -> ProtectedRun:
        self.stage = Stage.PROTECTED
        is_inner = self.key_owner is not None
        self.protected = ProtectedRun(self.adapter, self.attempt, self.transactions, is_inner)
        return self.protected

    def _owner_of_key(self) -> Exchange | None:
        if self.protected and self.protected.has_key and self.protected.is_open:
            return self
        return self.key_owner

    def _announce_missing_key(self, reason: str = "") -> None:
        if not (self.outer and self.outer.has_claimed):
            answers.announce_missing_key(self.adapter, self.attempt, reason)

    # Between the two points: the framework tells us how the handler ended

    def handle_error(self, error: Exception, answer: Callable[[Exception], Any]) -> Any:
        """The response to an error of the checks or the handler. `answer` is the view's own way."""
        if self.stage is Stage.PROTECTED and self.protected:
            with self._answering_refusal():
                self.protected.raised(error)
            if self.protected.is_open and self.protected.ends_in_refusal(error):
                return self.adapter.stand_in(503)  # On the loop, the mode ends only at the edge.
        if self.stage is Stage.TURNED_AWAY:
            return self._response_for_hooks()
        self._prepare_for_rollback()
        return answer(error)

    def _prepare_for_rollback(self) -> None:
        """DRF's exception handler is about to mark the open transactions for rollback."""
        if self.adapter.is_on_loop:
            self.transactions.doom()  # On the loop it cannot see our connection, so we do that.
        elif self.has_claimed:
            self.transactions.begin_if_possible()  # The mode may have ended the request's.

    def handler_returned(self, response: Any) -> None:
        """Before the view's own hooks, which may change the status or use the database."""
        if self.stage is Stage.PROTECTED and self.protected:
            self.protected.returned(getattr(response, "status_code", 0))

    # A replay or a refusal

    @contextmanager
    def _answering_refusal(self) -> Iterator[None]:
        """Turns the request away if the block ends in a replay or a refusal of its own."""
        try:
            yield
        except TurnedAway:
            pass
        except Completed:
            self._turn_away()
        except Refused as refusal:
            if refusal is not self.attempt.ending.refusal or self.key_owner:
                raise
            self._turn_away()

    def _turn_away(self) -> None:
        self.stage = Stage.TURNED_AWAY
        refusal = self.attempt.ending.refusal
        if refusal:
            self.transactions.roll_back()
            if isinstance(refusal, refusals.KeyRequired):
                self._announce_missing_key(refusal.code)
            answers.announce_refusal(self.adapter, self.attempt)
        self.transactions.begin_if_possible()

    def _response_for_hooks(self) -> Any:
        if self.attempt.ending.refusal and self.adapter.hooks_shape_refusals():
            self.stage = Stage.REFUSED
            return answers.refusal(self.adapter, self.attempt)
        return self.adapter.stand_in(answers.status_for_hooks(self.adapter, self.attempt))


def _exchange_of(request: Any) -> Exchange | None:
    exchange = serving.get()
    return exchange if exchange and exchange.adapter.http_request is request else None
