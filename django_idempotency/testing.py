"""For a project's own tests: a client with keys, a clock, and proof against retries and crashes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from email.message import Message
from functools import partial
from itertools import count
from textwrap import shorten
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote, urlsplit
from uuid import uuid4

from django.conf import settings
from django.db import connections
from django.db.models import F
from django.dispatch import Signal
from django.http import QueryDict
from django.test import override_settings
from django.urls import Resolver404, resolve
from django.utils import translation
from django.utils.crypto import get_random_string
from django.utils.encoding import force_bytes

from . import _settings, exceptions, signals
from ._calls import worker
from ._clock import UtcDateTimeField, UtcNow
from ._engine import tenants
from ._http.fingerprints import FORM
from ._http.keys import key_from_field
from ._http.pages import FORM_FIELD
from ._http.policy import WRITE_METHODS, Policy
from ._phases import UNRESOLVED
from ._views.routes import writes
from .models import QueuedCall, Reconciliation, Record, Reservation

if TYPE_CHECKING:
    from django.test import AsyncClient, Client

__all__ = ["advance", "assert_idempotent", "with_keys"]

_Client = TypeVar("_Client", bound="Client | AsyncClient")


def with_keys(client: _Client) -> _Client:
    """The same test client, now adding a fresh key to each write that has none."""
    vars(client)["generic"] = _adding_keys(client)
    return client


def advance(time: timedelta) -> None:
    """Make that much time pass for everything stored. The database's clock cannot be patched."""
    if time < timedelta(0):
        raise ValueError("advance() takes a timedelta that is not negative.")
    for alias, schema in tenants.places(_settings.databases()):
        with tenants.in_place(alias, schema):
            for model in (Record, Reconciliation, QueuedCall):
                times = [each for each in model._meta.fields if isinstance(each, UtcDateTimeField)]
                earlier = {each.name: F(each.name) - time for each in times}
                model.objects.using(alias).update(**earlier)


def assert_idempotent(
    send: Callable[[str], Any], effects: Callable[[], int], *, expect: int = 1
) -> None:
    """Check the replay, then crash the operation at every statement and commit, and retry it.

    `send(key)` makes the request with a test client and returns the response, or calls the `once`
    function and returns its result. It is called with many keys, and each must be able to succeed.
    `effects()` counts what should happen, which is `expect` more for each key. The calls that the
    operation queues are run and crashed too.
    """
    __tracebackhide__ = True
    if any(connection.in_atomic_block for connection in connections.all(initialized_only=True)):
        raise AssertionError(
            "assert_idempotent needs real commits, but was called inside a transaction. Use "
            "TransactionTestCase, or @pytest.mark.django_db(transaction=True)."
        )
    with override_settings(IDEMPOTENCY_QUEUE=None):
        _Trial(send, effects, expect).run()


# Adding keys


def _adding_keys(client: Any) -> Callable[..., Any]:
    """A stand-in for `generic`, through which all three clients send every request."""
    send = client.generic

    def generic(
        method: str,
        path: object,
        data: Any = "",
        content_type: str = "application/octet-stream",
        *args: Any,
        headers: Any = None,
        **extra: Any,
    ) -> Any:
        if method.upper() in WRITE_METHODS:
            policy = _policy(method.upper(), str(path))
            given = map(_header_name, (*(headers or ()), *extra, *client.defaults))
            if policy.key_from is key_from_field:
                content_type = content_type if data else FORM
                data = _with_field(force_bytes(data), content_type)
                if settings.CSRF_COOKIE_NAME not in client.cookies:  # It names a guest.
                    client.cookies[settings.CSRF_COOKIE_NAME] = get_random_string(32)
            elif (name := policy.dialect.key_header) and _header_name(name) not in given:
                headers = {**(headers or {}), name: str(uuid4())}
        return send(method, path, data, content_type, *args, headers=headers, **extra)

    return generic


def _policy(method: str, url: str) -> Policy:
    path = unquote(urlsplit(url).path)
    try:
        with translation.override(
            translation.get_language_from_path(path) or translation.get_language()
        ):
            callback = resolve(path).func
    except Resolver404:  # Middleware may yet choose other patterns.
        return _settings.policy()
    found = (write.table.policy(method) for write in writes(callback) if write.method == method)
    return next(found, None) or _settings.policy()


def _header_name(name: str) -> str:
    return name.upper().replace("-", "_").removeprefix("HTTP_")


def _with_field(body: bytes, content_type: str) -> bytes:
    parsed = Message()
    parsed["Content-Type"] = content_type or ""
    if parsed.get_content_type() == FORM:
        has_key = FORM_FIELD in QueryDict(body)
        return body if has_key else f"{FORM_FIELD}={uuid4()}&".encode() + body
    disposition = f'Content-Disposition: form-data; name="{FORM_FIELD}"'
    if (boundary := parsed.get_boundary()) and disposition.encode() not in body:
        return f"--{boundary}\r\n{disposition}\r\n\r\n{uuid4()}\r\n".encode() + body
    return body


# One clean run, and then a crash and a retry at each moment

_A_RESULT, _STREAMED = "a result", object()


class _Trial:
    def __init__(self, send: Callable[[str], Any], effects: Callable[[], int], expect: int) -> None:
        self._send, self._effects, self._expect = send, effects, expect

    def run(self) -> None:
        __tracebackhide__ = True
        self._check_replay()
        records = Reservation.objects.using(self._event.database)
        faults: list[str] = []
        for moment in count():
            key, before, crash = str(uuid4()), self._effects(), _Crash(at=moment)
            earlier = list(records.filter(state__in=UNRESOLVED).values_list("digest", flat=True))
            calls = _NewCalls()
            with crash.armed():
                self._send(key)
                calls.run(crash)
            if crash.point is None:
                break
            # The retry comes late, when a mere lease would have run out.
            left = records.exclude(digest__in=earlier)
            left.running().update(abandon_at=UtcNow())
            with _listening(signals.refused) as refusals, _listening(signals.completed) as ran:
                answer = self._answer(key)[0]
                calls.run()
            happened = self._effects() - before
            is_blocked = refusals and any(
                record.mode == "reservation" for record in left.indeterminate()
            )
            excess = happened - self._expect
            if excess > 0 or not (is_blocked or (excess == 0 and answer == self._usual)):
                ran_a_step = len(ran) > 1
                fault = (
                    f"After a crash {crash.point}, the retry got {answer} and the operation had "
                    f"{happened} effect(s). {self._likely_fix(crash, excess, answer, ran_a_step)}"
                )
                # Only a retry that runs no step shows that an effect is outside them all.
                if not ran_a_step:
                    raise AssertionError(fault)
                faults.append(fault)
        if faults:
            raise AssertionError(faults[0])
        if moment == 0:
            raise AssertionError(
                "No SQL ran in this thread, so nothing could be crashed. "
                "Make the request with a test client, not through a live server."
            )

    def _answer(self, key: str) -> tuple[object, Any]:
        """How it ended, and what a replay must repeat."""
        try:
            answer = self._send(key)
        except exceptions.Refused as refusal:
            return refusal.code, None
        if not hasattr(answer, "status_code"):
            return _A_RESULT, answer
        return answer.status_code, _STREAMED if answer.streaming else answer.content

    def _check_replay(self) -> None:
        __tracebackhide__ = True
        key, before, calls, expect = str(uuid4()), self._effects(), _NewCalls(), self._expect
        with _listening(signals.completed) as completions:
            self._usual, first = self._answer(key)
        if self._usual == _A_RESULT and completions and completions[-1].status:
            raise AssertionError("send(key) must return the response.")
        calls.run()
        for call in calls.remaining():
            if call.failure:
                raise AssertionError(f"The queued call of {call.name} failed: {call.failure}.")
        if (happened := self._effects() - before) != expect:
            raise AssertionError(
                f"The first attempt got {self._usual} and had {happened} effect(s), not {expect}. "
                "send(key) must succeed, and effects() must count one for each success, or else "
                "expect= must say how many."
            )
        calls = _NewCalls()
        with _listening(signals.replayed) as replays:
            status, second = self._answer(key)
        calls.run()
        if (happened := self._effects() - before) != expect or not completions:
            cause = (
                "Send exactly the same request, as the same caller, for the same key."
                if completions
                else "No key was stored: put @idempotent on the view, and send the key in the "
                "header that its policy reads. For a function, use @once."
            )
            raise AssertionError(
                f"Sent twice with one key, the operation had {happened} effect(s). {cause}"
            )
        if first is not _STREAMED and (not replays or second != first):
            raise AssertionError(
                f"The retry got {status}, and not the first response again. "
                "send(key) must make the same request for the same key, and authorize_replay or "
                "get_object must still let the caller in."
            )
        # Steps and inner functions complete before it.
        self._event = next((each for each in completions if each.status), completions[-1])

    def _likely_fix(self, crash: _Crash, excess: int, answer: object, ran_a_step: bool) -> str:
        mode, database = self._event.mode, self._event.database
        if excess > 0 and crash.call:
            return (
                f"The queued function {crash.call} has an effect that it may repeat. Send the "
                "provider a downstream_key and count what it would keep, or use a reservation."
            )
        others = sorted(crash.databases_written - {database})
        if excess > 0 and mode == "resumable" and ran_a_step:
            return (
                "The effect is in a step that may run again. Make that step a reservation, or "
                "send the provider a downstream_key and count what it would keep."
            )
        if excess > 0 and mode == "resumable":
            return "The effect sits outside any step, so each attempt has it. Move it into a step."
        if excess > 0 and mode == "reservation":
            return "The effect comes before the key is claimed. Move it into the handler."
        if excess > 0 and others:
            return (
                f"The code writes to the database {others[0]!r}, but its receipt covers only "
                f"{database!r}. Write to one database, or use a reservation."
            )
        if excess > 0:
            return (
                "The effect is outside the receipt's transaction, as an e-mail or an HTTP call is. "
                "Move it to a once function, and queue that with later()."
            )
        if answer != self._usual and mode == "resumable":
            return (
                "A retry must reach the same steps. Move any check that the first step's writes "
                "can fail into that step."
            )
        if answer != self._usual:
            return f"send(key) must be able to get {self._usual} for every key: give it more data."
        return (
            "A success was reported for an effect that was lost, as on_commit hooks are in a "
            "crash. Move it to a once function, and queue that with later()."
        )


class _NewCalls:
    """Those that are queued from now on."""

    def __init__(self) -> None:
        self._earlier: set[object] = set()
        self._earlier = {call.pk for call in self.remaining()}

    def remaining(self) -> list[QueuedCall]:
        tables = (QueuedCall.objects.using(alias) for alias in _settings.databases())
        calls = (call for table in tables for call in table.order_by("due_at"))
        return [call for call in calls if call.pk not in self._earlier]

    def run(self, crash: _Crash | None = None) -> None:
        """Each once, and the delayed ones last. A call that queues itself with `after` stops."""
        tried: set[object] = set()
        for is_first_pass in (True, False):
            delayed = [] if is_first_pass else self.remaining()
            while calls := [
                call
                for call in self.remaining()
                if call.pk not in tried and (call.attempts or _is_due(call) or call in delayed)
            ]:
                for call in calls:
                    tried.add(call.pk)
                    if crash:
                        crash.call = call.name
                    _row_of(call).exclude(due_at=None).update(due_at=UtcNow())
                    worker.run(call)


def _row_of(call: QueuedCall) -> Any:
    return QueuedCall.objects.using(call._state.db).filter(pk=call.pk)


def _is_due(call: QueuedCall) -> bool:
    return _row_of(call).due().exists()


@contextmanager
def _listening(signal: Signal) -> Iterator[list[signals.Event]]:
    events: list[signals.Event] = []

    def receive(event: signals.Event, **kwargs: Any) -> None:
        events.append(event)

    signal.connect(receive)
    try:
        yield events
    finally:
        signal.disconnect(receive)


_WRITES = ("INSERT", "UPDATE", "DELETE", "REPLACE", "MERGE", "WITH")


class _Killed(BaseException):
    """Not an Exception, so that no error handling mistakes it for something to handle."""


class _Crash:
    """Counts the moments around statements and commits, and dies at one of them.

    From then on every statement fails, so clean-up code gets to write nothing.
    """

    def __init__(self, at: int) -> None:
        self._at = at
        self.moments_passed = 0
        self.point: str | None = None
        # The name of the queued function that had begun last, if any had.
        self.call = ""
        self.databases_written: set[str] = set()
        self._uncommitted: set[str] = set()

    @contextmanager
    def armed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for connection in connections.all():
                stack.enter_context(connection.execute_wrapper(self._execute))
            with suppress(_Killed):
                yield

    def _execute(self, execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
        connection = context["connection"]
        text = str(sql).strip()
        statement = f"`{shorten(text[:300], 100, placeholder=' ...')}` on {connection.alias!r}"
        self._pass(f"before {statement}")
        result = execute(sql, params, many, context)
        if text.upper().startswith(_WRITES):
            self.databases_written.add(connection.alias)
            if connection.in_atomic_block:
                self._uncommitted.add(connection.alias)
                connection.on_commit(partial(self._committed, connection.alias))
            self._pass(f"after {statement}")
        return result

    def _committed(self, alias: str) -> None:
        if alias in self._uncommitted:
            self._uncommitted.remove(alias)
            self._pass(f"after COMMIT on {alias!r}")

    def _pass(self, moment: str) -> None:
        if self.point is None and self.moments_passed == self._at:
            self.point = moment
        self.moments_passed += 1
        if self.point is not None:
            raise _Killed
