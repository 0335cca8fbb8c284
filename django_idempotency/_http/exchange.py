"""One request to a protected view. The framework calls the handler, and we take two points:

    serve(call)   outermost: owns the transactions, and sees the finished response or the error
    claim()       after the view's checks: enters the mode, or leaves with a replay or a refusal

A framework's adapter subclasses `Exchange`, and overrides what differs from Django's own ways.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from operator import itemgetter
from typing import Any

from asgiref.sync import sync_to_async
from django.core import exceptions
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connections, transaction
from django.http import Http404, HttpResponseBase, QueryDict
from django.http.multipartparser import MultiPartParserError
from django.urls import get_resolver, get_urlconf
from django.utils.encoding import escape_uri_path

from .. import _ids, _settings, scopes, signals
from .._engine import modes, transactions
from .._engine.attempt import Attempt, Completed, IdempotencyContext, Result, Row, running
from .._engine.backends import store_for
from .._text import dotted_name
from ..exceptions import Indeterminate, Refused, ResultGone, Unavailable
from . import access, atomic_requests, fingerprints, keys, pages, refusals, responses, threads
from .policy import NO_USER_UNDER_PROTECT, Entry

# The exceptions that Django itself answers with a 4xx.
DJANGOS_CLIENT_ERRORS = (
    Http404,
    MultiPartParserError,
    exceptions.BadRequest,
    exceptions.PermissionDenied,
    exceptions.SuspiciousOperation,
)
_COME_BACK_LATER = (408, 425, 429)
_REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")

serving: ContextVar[Exchange | None] = ContextVar("serving", default=None)


class _Answered(BaseException):
    """Leaves the view before its handler. No `except Exception` of the project's can stop it."""


class Exchange:
    # Under ninja, an operation's `auth` alone says who is calling.
    auth_names_caller = False
    # The mode that it has entered and not yet left, if any.
    mode = ""
    # What the handler raised, if the framework is to answer it, or else the status it returned.
    error: Exception | None = None
    status = 0
    is_async = has_claimed = holds_key = False
    # The key is claimed only when the decorated function is reached.
    waits_for_handler = False
    # Those of a resumable attempt. Unlike `attempt.steps`, they outlast the mode.
    steps: Any = None
    # What to store, if the response was taken before the view had ended.
    kept: Result | None = None
    _ran_middleware = False
    _original_request_id = receipts_alias = ""

    def __init__(self, view: Any, request: Any, entry: Entry | None, callback: Any) -> None:
        """`view` is an instance or a function, and `callback` stands for it if it has no route."""
        self.view, self.entry = view, entry
        self.policy: Any = entry and (entry.policy or entry.projects_policy())
        self.http_request = self.request = request
        outer = serving.get()
        self.outer = outer if outer and outer.http_request is request else None
        # The exchange whose handler has called this view, and whose key covers both.
        self.holder: Exchange | None = self.outer and (
            self.outer if self.outer.holds_key and self.outer.mode else self.outer.holder
        )
        # A test may give one unrouted request to a view twice. That is a retry.
        if not ((self.outer or request.resolver_match) and hasattr(request, "idempotency")):
            given = keys.header(request, _settings.request_id_header())
            request_id = given if given and _REQUEST_ID.fullmatch(given) else _ids.new_id()
            request.idempotency = IdempotencyContext(Attempt(request_id=request_id))
        self.attempt: Attempt = request.idempotency._attempt
        self.callback = request.resolver_match.func if request.resolver_match else callback
        is_atomic = any(map(itemgetter("ATOMIC_REQUESTS"), connections.settings.values()))
        self.atomic_aliases = atomic_requests.aliases_for(self.callback) if is_atomic else []
        self.transactions, self._mode_stack = atomic_requests.RequestTransactions(), ExitStack()
        self._savepoints: dict[str, transactions.Savepoint] = {}

    # The outer point

    def serve(self, call: Callable[[], Any]) -> Any:
        with self._as_current(), ExitStack() as request:
            try:
                if self.atomic_aliases:
                    self.begin_request()
            finally:
                request.push(self.transactions)
            try:
                with self._mode_stack:
                    try:
                        response = call()
                    except Exception as error:
                        self._store_if_final(error)
                        raise
                    response = self._finish(response)
            except _Answered:
                response = self._answer()
            except Exception as error:
                if not (self.holds_key and error is self.attempt.refusal):
                    raise self._as_escaping(error)  # noqa: B904 (it is the error, or chained to it)
                response = self._answer()
        return self._with_id_headers(response)

    async def aserve(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """A request that needs nothing of the database stays on the loop."""
        if not self.needs_thread():
            with self._as_current():
                return self._with_id_headers(await call())
        self.is_async = True
        return await threads.in_own_thread(
            self.http_request, partial(self.serve, partial(threads.run_handler, call))
        )

    def run(self, handler: Callable[[], Any]) -> Any:
        """Both points, for a handler whose view's checks have run already."""
        return self.serve(partial(self.claim_and_call, handler))

    async def arun(self, handler: Callable[[], Awaitable[Any]]) -> Any:
        if not self.needs_thread():
            with self._as_current():
                await self.aclaim()
                return self._with_id_headers(await handler())

        def run() -> Any:
            threads.load_user(self.request)
            return self.run(partial(threads.run_handler, handler))

        return await threads.in_own_thread(self.http_request, run)

    def claim_and_call(self, handler: Callable[[], Any]) -> Any:
        self.claim()
        return self.validate_response(handler())

    def around_handler(self, handler: Callable[[], Any]) -> Any:
        """The inner point, where the view goes on to change the response, as `gzip_page` does.

        So a replay is returned to it, and what is stored is the handler's own response.
        """
        try:
            response = self.claim_and_call(handler)
        except _Answered:
            return self._answer()
        except Exception as error:
            self._store_if_final(error)
            self._leave_mode(error)
            raise self._as_escaping(error)  # noqa: B904
        if self.mode and not self.holder:
            self.status = response.status_code
            self.look_for_object_now()
            if self.mode == "receipt" and not self.commits(self.status):
                self.roll_back_receipt(self.status)
            elif self.holds_key and getattr(response, "is_rendered", True):
                self._keep(response)
            elif self.holds_key:  # Until it is rendered, the view may still change its data.
                response.add_post_render_callback(self._keep)
        return response

    def _keep(self, response: Any) -> None:
        self.kept = self.as_result(response, response)

    def needs_thread(self) -> bool:
        """Whether an async request will use the database on our account."""
        if self.policy and (self.holder or not self.is_left_alone()):
            return True
        return bool(self.atomic_aliases) and self._is_in_djangos_place()

    def begin_request(self) -> None:
        # Any other protected call gets them too, since a refusal marks them for rollback.
        is_protected = self.policy and not (self.holder or self.is_left_alone())
        if is_protected or self._is_in_djangos_place():
            self.transactions.begin(self.atomic_aliases)
            atomic_requests.require_nothing_before(self.atomic_aliases, self.view_name)

    def _is_in_djangos_place(self) -> bool:
        is_routed = self.http_request.resolver_match and not self.outer
        return bool(is_routed) and atomic_requests.is_taken_over(self.callback)

    def is_left_alone(self) -> bool:
        """True for a request that, by its headers alone, will run just as if unprotected."""
        policy, name = self.policy, self.policy.dialect.key_header
        if policy.mode == "receipt" or policy.required or policy.key_from or name is None:
            return False
        return keys.header(self.http_request, name) is None

    @contextmanager
    def _as_current(self) -> Iterator[None]:
        tokens = serving.set(self), running.set(self.http_request.idempotency)
        try:
            yield
        finally:
            self.mode = ""
            serving.reset(tokens[0])
            running.reset(tokens[1])

    # The inner point

    def claim(self) -> None:
        if self.has_claimed:
            self.require_still_protected()
        if self.policy is None or self.has_claimed:
            return
        self.has_claimed = True
        if self.entry and self.entry.faults:
            raise self.entry.faults[0].as_exception(self.view_name)
        if self.holder:
            self.join_caller()
            return
        if self.attempt.digest or self.attempt.former_digests:
            raise ImproperlyConfigured(
                f"{self.view_name} is the second idempotent call of one request, but a key covers "
                "one call. Decorate the method that calls them, or its class."
            )
        try:
            if self._identify():
                self._enter_mode()
            else:
                self._announce_missing_key()
                if self.policy.mode == "receipt":
                    self._enter_receipt_without_key()
        except fingerprints.UnusableBody as error:
            raise self.as_bad_request(error) from None
        except Refused as refusal:
            if isinstance(refusal, refusals.KeyInvalid):
                self.attempt.refusal = refusal
            elif refusal is not self.attempt.refusal:
                raise
            raise _Answered from None
        self._original_request_id = "" if self.is_left_alone() else self.attempt.request_id

    def require_still_protected(self) -> None:
        if not self.mode and (self.holds_key or self.attempt.refusal):
            raise ImproperlyConfigured(
                f"{self.view_name} reached its handler a second time, after the protection had "
                "ended. Try again inside the handler, or leave that to the client."
            )

    async def aclaim(self) -> None:
        if self.is_async or signals.key_missing.has_listeners(signals.Event):
            await sync_to_async(self.claim)()
        else:
            self.claim()

    def _identify(self) -> bool:
        """Describe the operation on the attempt. False if there is no key."""
        request, policy, attempt = self.request, self.policy, self.attempt
        attempt.rules, attempt.view_name = policy, self.view_name
        self.reading = reading = keys.Reading(self.auth_names_caller)
        if self.entry and self.entry.by_route:
            reading.before_use = self.require_user
        key_from = policy.key_from and self.key_from
        digest, *former = reading.digests(
            request, policy, partial(keys.read_key, request, policy, key_from)
        )
        attempt.key, fault = reading.key and reading.key[: _ids.MAX_KEY_LENGTH], reading.refusal
        if not (digest or former or fault):
            return False
        if digest or former:
            only = policy.using is None and _settings.only_database()
            attempt.alias = only or _settings.database(policy.using, request)
        if fault and not self._is_stored(former):
            raise fault
        fingerprinter, custom = self.fingerprinter(), policy.fingerprint
        attempt.fingerprint = fingerprinter.fingerprint(
            custom and partial(custom, request), self._secret_names()
        )
        if fingerprinter.is_unreadable:  # Refused, unless an earlier release let it through.
            digest, former = "", [digest, *former]
            if not self._is_stored(former):
                raise fingerprints.nested_too_deeply()
        user, credential = self.caller()
        attempt.digest, attempt.former_digests = digest, former
        attempt.actor, attempt.caller_id = scopes._actor(user, credential), scopes._caller_id(user)
        attempt.method, attempt.path = request.method, escape_uri_path(request.path)
        attempt.authorise, attempt.as_failure = self._authorise, self._as_failure
        return True

    def _secret_names(self) -> list[str]:
        """Those given to `sensitive_post_parameters`, whether or not that has run yet."""
        marked = getattr(self.http_request, "sensitive_post_parameters", ())
        inside = self.entry.secret_names if self.entry else ()
        return [*([marked] if isinstance(marked, str) else marked), *inside]

    def _is_stored(self, digests: list[str]) -> bool:
        with self.attempt.unavailable_if_transient():
            return bool(digests) and store_for(self.attempt).has_any(digests)

    def _enter_mode(self) -> None:
        attempt, mode, aliases = self.attempt, self.policy.mode, self.transactions.aliases
        self.holds_key, self.receipts_alias = True, attempt.alias
        if mode != "receipt" and aliases:
            atomic_requests.require_nothing_held(aliases, self.view_name)
            with attempt.unavailable_if_transient():
                self.transactions.close()  # What the view's checks wrote commits first.
        joined = self.transactions if mode == "receipt" and attempt.alias in aliases else None
        try:
            self._mode_stack.push(modes.claim(store_for(attempt), joined))
        except Completed:
            attempt.refusal = None
            modes.replay(attempt, status_suffices=self.policy._status_suffices)
            raise _Answered from None
        self.mode, self.steps = mode, attempt.steps
        if mode != "receipt":
            self._mode_stack.push(self.transactions)  # They end before the outcome is stored.
        if mode == "reservation" and aliases:
            with attempt.unavailable_if_transient():
                self.transactions.begin(aliases)
                self._savepoints = {each: transactions.savepoint(each) for each in aliases}
        if not hasattr(self.view, "authorize_replay") and self.looks_up_object():
            attempt.is_object_hidden = partial(self.is_object_hidden, self.copy_of_view())
        attempt.has_begun = True

    def _enter_receipt_without_key(self) -> None:
        """Nothing is stored, but the handler's writes are still all or nothing."""
        self.receipts_alias = alias = _settings.database(self.policy.using, self.request)
        self.attempt.alias = self.attempt.alias or alias
        if alias in self.transactions.aliases:
            self._mode_stack.push(self.transactions.pop_all())
        else:
            self._mode_stack.enter_context(transaction.atomic(alias))
        self.mode, self._savepoints = "receipt", {alias: transactions.savepoint(alias)}

    def join_caller(self) -> None:
        """The caller's key answers for this handler too."""
        caller, mode = self.attempt.innermost, self.policy.mode
        outer = caller.rules.mode if self.holder else ""
        if outer == "resumable" and mode != "resumable":
            raise ImproperlyConfigured(
                f"Resumable code calls a handler with a {mode}, which would run again when it "
                "resumes. Call it in a step of that mode."
            )
        alias = _settings.database(self.policy.using, self.request)
        if outer == "receipt" and (mode, alias) != ("receipt", caller.alias):
            raise ImproperlyConfigured(
                "A handler with a receipt calls one whose effects its rollback cannot undo: a "
                "reservation, or a receipt in another database. Give the caller a reservation."
            )
        # It cannot vouch for what its caller did.
        self._mode_stack.callback(setattr, caller, "no_effect", caller.no_effect)
        if mode == "receipt":
            self._enter_receipt_without_key()

    def _announce_missing_key(self, reason: str = "") -> None:
        # Free if nobody listens: during a rollout this is most writes.
        is_first = not (self.outer and self.outer.has_claimed)
        if is_first and signals.key_missing.has_listeners(signals.Event):
            actor = scopes._actor(*self.caller())
            unknown = dict.fromkeys(("key", "command_id", "database", "duration"))
            self.attempt.announce(signals.key_missing, reason=reason, actor=actor, **unknown)

    # How the handler ends

    def raised(self, error: Exception) -> None:
        """The framework is about to give this error to the project's exception handler."""
        self.error = error
        if self.hides_effects(error) or error is self.attempt.refusal:
            raise error
        if self.has_claimed and not self.is_async:
            if self.mode == "receipt":
                self._leave_mode(error)  # That handler may use the database.
            self.transactions.shield_caller(self.atomic_aliases)

    def look_for_object_now(self) -> None:
        """Before the view clears what its queryset needs, such as the current tenant."""
        if self.holds_key and self.mode and self.status < 400 and not self.is_async:
            with suppress(Error):  # The mode then asks again.
                is_hidden = self.attempt.is_object_hidden()
                self.attempt.is_object_hidden = lambda: is_hidden

    def hides_effects(self, error: Exception) -> bool:
        """Whether a 4xx for it would tell the client to use a new key, though writes stand."""
        has_steps = self.steps and self.steps.may_have_effects
        return bool(has_steps or (self.has_claimed and transactions.raised_by_commit_hook(error)))

    def is_final(self, error: Exception) -> bool:
        """Whether the response to it is to be stored."""
        stores_errors = self.mode in ("reservation", "resumable")
        return stores_errors and self.is_client_error(error) and not self.hides_effects(error)

    def commits(self, status: int) -> bool:
        """Whether a receipt's handler that returned this status meant its writes to stand."""
        if self.attempt.innermost.no_effect or status >= 500:
            return False
        if status < 400:
            return True
        is_doomed = transactions.is_rollback_only(self.receipts_alias)
        return self.policy.commit_client_errors and not is_doomed

    def _store_if_final(self, error: Exception) -> None:
        transactions.explain_durable_block(error)
        if self.holds_key and self.mode:
            self.attempt.is_client_error = self.is_client_error(error)
        if self.is_final(error) and isinstance(error, DJANGOS_CLIENT_ERRORS):
            self.transactions.roll_back()
            self._store(_djangos_answer(self.http_request, error))

    def _finish(self, response: Any) -> Any:
        attempt, error = self.attempt, self.error
        if error and (self.mode or self.is_async):
            self.transactions.roll_back()
        if not self.mode:
            return response
        if error and not self.is_final(error):
            self._leave_mode(error)
            return response
        status = 400 if error else max(self.status, getattr(response, "status_code", 200))
        if self.mode == "receipt" and not self.commits(status):
            self.roll_back_receipt(status)
            return response
        if self.holds_key or not self.holder:
            response = self.through_middleware(response)
        if self.mode == "receipt" and not self.holder:
            self.rendered(response)  # That can run the project's code too.
        if status < 400 and not attempt.no_effect:
            for alias, savepoint in self._savepoints.items():
                transactions.require_intact(alias, savepoint)
        if self.holds_key:
            if self.mode != "receipt":
                self.transactions.close()
            attempt.is_client_error = 400 <= status < 500
            # The retry that such a status asks for must resume, and not get it again.
            asks_to_retry = self.steps and response.status_code in _COME_BACK_LATER
            has_failed = status >= 500 or asks_to_retry
            failed_with = max(status, response.status_code)
            self._store(response, failure=f"HTTP {failed_with}" if has_failed else "")
        return responses.finished(response) if self._ran_middleware else response

    def through_middleware(self, response: Any) -> Any:
        """We render before Django would, so its middleware's turn at the data has to come now."""
        is_routed = self.http_request.resolver_match and hasattr(response, "render")
        for process in responses.template_middleware() if is_routed and not self.kept else ():
            response = threads.awaited(process(self.http_request, response))
            self._ran_middleware = True
        return response

    def _store(self, response: Any, failure: str = "") -> None:
        stored = self.rendered(response)  # That may set `kept`.
        self.attempt.result = self.kept or self.as_result(response, stored)
        if self.attempt.may_resume:
            self.attempt.failure = failure
        self._leave_mode()

    def as_result(self, response: Any, stored: Any) -> Result:
        policy, command_id = self.policy, self.attempt.command_id
        if self.mode == "receipt":
            responses.add_command_id(stored, command_id, in_body=policy.dialect.meta_command_id)
            response[responses.COMMAND_ID_HEADER] = command_id
        if not policy.store_response:
            return Result(stored.status_code, "", None)
        result = responses.to_stored(stored)
        return pages.with_nonce(result, self.http_request) if "html" in result.headers else result

    def roll_back_receipt(self, status: int) -> None:
        if self.holds_key:
            self.attempt.failure = f"HTTP {status}"
        else:
            transaction.set_rollback(True, self.receipts_alias)
        self._leave_mode()

    def _leave_mode(self, error: Exception | None = None) -> None:
        self.mode = ""
        if error:
            transactions.explain_durable_block(error)
            self._mode_stack.__exit__(type(error), error, error.__traceback__)
        else:
            self._mode_stack.close()

    def _as_escaping(self, error: Exception) -> Exception:
        attempt = self.attempt
        has_failed = attempt.has_begun and not (attempt.is_stored or attempt.no_effect)
        is_blocked = self.holds_key and self.policy.mode != "receipt" and has_failed
        return self._as_failure(error) if is_blocked or self.hides_effects(error) else error

    def _as_failure(self, error: Exception) -> Exception:
        """The error in a form that no client can take for "nothing happened"."""
        if not self.is_client_error(error):
            return error
        failure = RuntimeError(f"{dotted_name(error)} was raised after writes had committed.")
        failure.__cause__ = error
        return failure.with_traceback(error.__traceback__)

    # Answers of our own

    def _authorise(self, row: Row) -> None:
        if hasattr(self.view, "authorize_replay"):
            access.authorize_replay(self.view, self.request, self.attempt.alias)
        elif self.looks_up_object() and not row.object_hidden:
            access.look_for_object(self.view, self.attempt.alias)

    def _answer(self) -> HttpResponseBase:
        attempt, dialect = self.attempt, self.policy.dialect
        refused, row = attempt.refusal, attempt.row
        if refused is None:
            self._original_request_id = row.request_id
            replay = responses.Replay(row)
            replay[dialect.replay_header] = "true"
            pages.renew_nonce(replay, self.http_request)
            return replay
        if row and isinstance(refused, Indeterminate | ResultGone):
            self._original_request_id = row.request_id
        refusal = refusals.word(refused, row, dialect, attempt.request_id, self.http_request)
        if isinstance(refused, Unavailable):
            self.transactions.roll_back()
        else:
            self.transactions.close()
        if isinstance(refused, refusals.KeyRequired):
            self._announce_missing_key(refused.code)
        attempt.announce(signals.refused, refusal.status, refused.code)
        response = self.refusal_response(refusal, refused.__cause__)
        for name, value in refusals.headers(refusal, dialect).items():
            response[name] = value
        return response

    def _with_id_headers(self, response: Any) -> Any:
        if self.has_claimed and not self.holder and isinstance(response, HttpResponseBase):
            for name, value in self.id_headers().items():
                response[name] = value
            if self.policy.key_from and self.attempt.key:
                pages.mark_answered(response, self.http_request, self.attempt.key)
        return response

    def id_headers(self) -> dict[str, str]:
        dialect, attempt = self.policy.dialect, self.attempt
        headers = {dialect.request_id_header or _settings.request_id_header(): attempt.request_id}
        if dialect.original_request_header and self._original_request_id:
            headers[dialect.original_request_header] = self._original_request_id
        if dialect.echo_key and dialect.key_header and (key := attempt.key):
            sent = self.request.headers.get(dialect.key_header, "")
            headers[dialect.key_header] = sent if sent.lower() == key else key  # A UUID's own case.
        return headers

    # What differs by framework

    @property
    def view_name(self) -> str:
        if match := self.http_request.resolver_match:
            return match.view_name
        return f"{self.view.__module__}.{getattr(self.view, '__name__', type(self.view).__name__)}"

    def caller(self) -> tuple[Any, Any]:
        """The user and the credential."""
        return getattr(self.request, "user", None), getattr(self.request, "auth", None)

    def require_user(self) -> None:
        user, credential = self.request.user, self.request.auth
        if credential is None and not getattr(user, "is_authenticated", False):
            raise NO_USER_UNDER_PROTECT.as_exception(self.view_name)

    def key_from(self, request: Any) -> object:
        # A body that was cut before its key must not pass for one without a key.
        with fingerprints.whole_if_read(self.http_request):
            return self.policy.key_from(request)

    def fingerprinter(self) -> fingerprints.Fingerprinter:
        return fingerprints.Fingerprinter(self.request)

    def as_bad_request(self, error: fingerprints.UnusableBody) -> Exception:
        return error

    def validate_response(self, response: Any) -> Any:
        """Raise unless the view can use what its handler returned."""
        return response

    def is_client_error(self, error: Exception) -> bool:
        return isinstance(error, DJANGOS_CLIENT_ERRORS + self.policy.client_errors)

    def rendered(self, response: Any) -> Any:
        """The response to store."""
        return response.render() if hasattr(response, "render") else response

    def refusal_response(self, refusal: refusals.Refusal, cause: BaseException | None) -> Any:
        return refusals.response(refusal, self.policy.dialect, self.http_request)

    def looks_up_object(self) -> bool:
        return False

    def copy_of_view(self) -> Any:
        """To ask after the handler, as fresh as a replay's view would be."""
        fresh = copy.copy(self.view)
        fresh.kwargs = dict(self.view.kwargs)
        return fresh

    def is_object_hidden(self, fresh_view: Any) -> bool:
        return access.is_object_hidden(fresh_view, self.attempt.alias, self.is_client_error)


def _djangos_answer(request: Any, error: Exception) -> HttpResponseBase:
    """The response of the project's `handler400`, `handler403` or `handler404`."""
    statuses = {Http404: 404, exceptions.PermissionDenied: 403}
    status = next((code for kind, code in statuses.items() if isinstance(error, kind)), 400)
    if status == 400:
        request.POST = QueryDict()  # Or a page that reads a form past its limits would raise again.
    handler: Any = get_resolver(get_urlconf()).resolve_error_handler(status)
    return handler(request, exception=error)
