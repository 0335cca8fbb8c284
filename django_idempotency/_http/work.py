"""A protected request as work for the core, from the end of its view's checks to the response."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from django.utils.encoding import escape_uri_path

from .. import _codes, _settings
from .._core import engine, events
from .._core.attempt import Attempt
from .._core.operation import Operation, Rules, TurnedAway
from .._core.work import Ending, Work
from .._db.rows import Result, Row
from .._db.transactions import Block
from .._text import dotted_name, storable
from . import errors, identity, refusals, responses, streams, wording
from .dialect import Refusal
from .fingerprints import Fingerprinter
from .policy import Policy


class ViewWork(Work):
    """Django's own ways. A framework's adapter subclasses it, and overrides what differs."""

    def __init__(
        self,
        view: Any,
        request: Any,
        handler: Callable[[], Any],
        policy: Policy,
        attempt: Attempt,
        blocks: Mapping[str, Block],
    ) -> None:
        self.view = view
        self.request = request
        self.handler = handler
        self.policy = policy
        self.attempt = attempt
        self.blocks = blocks
        self.alias = ""
        self.response: Any = None
        # A client error that Django is to log, and show to middleware, once it is stored.
        self.left_to_django: Exception | None = None
        self._original_request_id: str | None = None

    def pass_through(self) -> Any:
        """For a request that the policy leaves alone."""
        response = self.handler()
        if isinstance(response, HttpResponseBase):
            for name, value in self.id_headers().items():
                response[name] = value
        return response

    def respond(self) -> HttpResponseBase:
        try:
            response = self._replay(row) if (row := self._run()) else self.fresh_response()
        except TurnedAway as refusal:
            response = self._refuse(refusal)
        for name, value in self.id_headers().items():
            response[name] = value
        return response

    def _run(self) -> Row | None:
        request, policy, attempt = self.request, self.policy, self.attempt
        key_from = policy.key_from and partial(self.call_key_from, policy.key_from)
        digest = identity.identify(request, policy, attempt, key_from)
        if digest is None or attempt.key is None:
            self.announce_missing_key()
            if policy.mode == "receipt":
                engine.run_without_key(_rules(request, policy), self, attempt)
            else:
                self.run()
            return None
        rules = _rules(request, policy)
        self.alias = rules.database
        operation = Operation(
            digest=digest,
            fingerprint=self.fingerprint(partial(identity.record_stands, digest, self.alias)),
            key=attempt.key,
            actor=self._actor(),
            view_name=self.view_name,
            method=request.method,
            path=escape_uri_path(self.http_request.path),
            caller_id=identity.caller_id(self.caller()[0]),
        )
        return engine.run(operation, rules, self, attempt)

    def announce_missing_key(self, reason: str = "") -> None:
        mode = self.policy.mode
        events.announce_missing_key(self.attempt, mode, self.view_name, self._actor, reason)

    def _actor(self) -> str:
        return storable(identity.actor(*self.caller()))

    # What the core asks

    def run(self) -> Ending:
        self._original_request_id = self.attempt.request_id
        self.response = self.call_handler()
        self.summary = f"HTTP {self.response.status_code}"
        return _ending(self.response)

    def result(self) -> Result:
        if self.left_to_django:
            self.response = errors.response_for(self.http_request, self.left_to_django)
        response = self.rendered()
        self.summary = f"HTTP {response.status_code}"
        if self.policy.mode == "receipt" and self.attempt.key:
            in_body = self.policy.dialect.meta_command_id
            responses.add_command_id(response, self.attempt.command_id, in_body=in_body)
        if not self.policy.store_response:
            return Result(response.status_code, "", None)
        return responses.to_stored(response)

    def is_client_error(self, error: Exception) -> bool:
        return isinstance(error, errors.CLIENT_ERRORS + self.policy.client_errors)

    def answer(self, client_error: Exception) -> bool:
        if not isinstance(client_error, errors.CLIENT_ERRORS):
            raise client_error  # Django has no answer to a project's own class.
        self.left_to_django = client_error
        return False

    def as_failure(self, error: Exception) -> Exception:
        if not self.is_client_error(error):
            return error
        failure = RuntimeError(f"{dotted_name(error)} was raised after writes had committed.")
        failure.__cause__ = error
        return failure.with_traceback(error.__traceback__)

    # What the caller gets

    def fresh_response(self) -> HttpResponseBase:
        if self.left_to_django:
            raise self.left_to_django
        return self.response

    def _replay(self, row: Row) -> HttpResponseBase:
        self._original_request_id = row.request_id
        response = responses.Replay(row)
        response[self.policy.dialect.replay_header] = "true"
        return response

    def _refuse(self, turned_away: TurnedAway) -> HttpResponseBase:
        request, policy, attempt = self.request, self.policy, self.attempt
        worded = refusals.explained(turned_away, request.method, escape_uri_path(request.path))
        refusal = wording.word(worded, policy.dialect, attempt.request_id, request.headers)
        if turned_away.row and refusal.code in (_codes.INDETERMINATE, _codes.RESPONSE_GONE):
            self._original_request_id = turned_away.row.request_id
        if refusal.code == _codes.KEY_REQUIRED and attempt.key is None:
            self.announce_missing_key(refusal.code)
        events.announce_refusal(
            attempt, policy.mode, self.view_name, self.alias or None, refusal.status, refusal.code
        )
        response = self.refusal_response(refusal, turned_away.__cause__)
        for name, value in wording.headers(refusal, policy.dialect).items():
            response[name] = value
        return response

    def id_headers(self) -> dict[str, str]:
        dialect, key = self.policy.dialect, self.attempt.key
        headers = {
            dialect.request_id_header or _settings.request_id_header(): self.attempt.request_id
        }
        if dialect.original_request_header and self._original_request_id:
            headers[dialect.original_request_header] = self._original_request_id
        if dialect.echo_key and dialect.key_header and key:
            sent = self.request.headers.get(dialect.key_header, "")
            headers[dialect.key_header] = sent if sent.lower() == key else key  # A UUID's own case.
        return headers

    # What differs by framework

    @property
    def http_request(self) -> HttpRequest:
        return self.request

    @property
    def view_name(self) -> str:
        if match := self.http_request.resolver_match:
            return match.view_name
        return f"{self.view.__module__}.{getattr(self.view, '__name__', type(self.view).__name__)}"

    def caller(self) -> tuple[Any, Any]:
        """The user and the credential."""
        return getattr(self.request, "user", None), getattr(self.request, "auth", None)

    def call_key_from(self, key_from: Callable[[Any], object], request: Any) -> object:
        """A body that was cut before its key must not pass for one without a key."""
        with streams.whole_if_read(request):
            return key_from(request)

    def fingerprint(self, key_is_taken: Callable[[], bool]) -> str:
        custom = self.policy.fingerprint
        return Fingerprinter(self.request).fingerprint(custom and partial(custom, self.request))

    def call_handler(self) -> HttpResponseBase:
        return self.handler()

    def rendered(self) -> HttpResponseBase:
        """The response to store."""
        if hasattr(self.response, "render"):
            self.response = self.response.render()
        return self.response

    def refusal_response(self, refusal: Refusal, cause: BaseException | None) -> HttpResponseBase:
        return wording.response(refusal, self.policy.dialect, self.http_request)


class CoveredWork(Work):
    """A protected handler that is called by one which holds the key, and gets its response."""

    def __init__(self, handler: Callable[[], Any]) -> None:
        self._handler = handler

    def respond(self, request: Any, policy: Policy, attempt: Attempt, outer: Rules | None) -> Any:
        rules = _rules(request, policy)
        engine.run_covered(outer or rules, rules, self, attempt)
        return self._response

    def run(self) -> Ending:
        self._response = self._handler()
        return _ending(self._response)

    def result(self) -> Result:
        return Result(0, "", None)  # Only its caller's is stored.


def _ending(response: Any) -> Ending:
    status = getattr(response, "status_code", 200)
    if status < 400:
        return Ending.SUCCESS
    return Ending.CLIENT_ERROR if status < 500 else Ending.FAILURE


def _rules(request: Any, policy: Policy) -> Rules:
    return Rules(
        mode=policy.mode,
        database=_settings.database(policy.using, request),
        retention=policy.retention,
        wait=policy.wait,
        abandon_after=policy.abandon_after,
        resume_within=policy.resume_within,
        commit_client_errors=policy.commit_client_errors,
        status_suffices=policy._status_suffices,
        keeps_result=policy.store_response,
    )
