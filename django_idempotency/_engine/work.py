"""What a handler leaves behind it, for its mode to act on."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.core.serializers.json import DjangoJSONEncoder
from django.db.transaction import TransactionManagementError

from .._text import storable
from ..exceptions import RetryAfter
from .rows import Result
from .vouching import mark_as_spent

MAX_NOTES_BYTES = 16 * 1024


class Work:
    """Each of its attributes changes through one of these methods."""

    def __init__(self) -> None:
        self.has_begun = False
        self.notes: dict[str, Any] = {}
        self.took_downstream_key = False
        # The handler has vouched that nothing happened.
        self.no_effect = False
        # An error that fails the attempt, even if the user's code has caught it.
        self.misuse: Exception | None = None
        # To run in the transaction that completes the record.
        self.after_completion: Callable[[], object] | None = None
        # For each call that it queued, a test of whether that has committed.
        self._queued_calls: list[Callable[[], bool]] = []

        self.result: Result | None = None
        # A failure that was returned and not raised, such as "HTTP 502".
        self.failure = ""
        # It has turned the request down.
        self.is_client_error = False

    @property
    def has_queued(self) -> bool:
        return any(has_committed() for has_committed in self._queued_calls)

    # While the handler runs

    def begin(self) -> None:
        self.has_begun = True

    def note(self, facts: dict[str, Any]) -> None:
        text = json.dumps({**self.notes, **facts}, cls=DjangoJSONEncoder, allow_nan=False)
        if len(text) > MAX_NOTES_BYTES:
            raise ValueError(
                f"An operation's notes may take {MAX_NOTES_BYTES} bytes as JSON, and these would "
                f"take {len(text)}. Note a reference to the data instead."
            )
        self.notes = storable(json.loads(text))

    def inherit_notes(self, notes: dict[str, Any]) -> None:
        """Those of the attempt that this one has taken over from."""
        self.notes = notes

    def take_downstream_key(self) -> None:
        self.took_downstream_key = True

    def queue_call(self, has_committed: Callable[[], bool]) -> None:
        self._queued_calls.append(has_committed)

    def mark_no_effect(self) -> None:
        if self.has_queued:
            raise TransactionManagementError(
                "mark_no_effect() or RetryAfter came after later(), after() or cancel() had "
                "committed, which is an effect. Do that once the operation is sure to go ahead."
            )
        self.no_effect = True

    @contextmanager
    def in_inner_view(self) -> Iterator[None]:
        """A view that the handler calls shares its key, but cannot vouch for what it has done."""
        no_effect = self.no_effect
        try:
            yield
        except RetryAfter as wait:
            mark_as_spent(wait)
            raise
        finally:
            self.no_effect = no_effect

    def misused(self, error: Exception) -> Exception:
        """Returns the error, for the caller to raise."""
        self.misuse = self.misuse or error
        return error

    def run_after_completion(self, callback: Callable[[], object]) -> None:
        self.after_completion = callback

    # When it ends

    def returned(self, result: Result | None) -> None:
        self.result = result

    def failed(self, why: str) -> None:
        self.failure = why

    def mark_client_error(self) -> None:
        self.is_client_error = True

    def forget_result(self) -> None:
        """A caller's transaction may hold thousands of receipts, and need not hold their bodies."""
        self.result = None
