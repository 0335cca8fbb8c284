"""A view's handler inside its mode, and what each way of ending means for the key.

    enter --> open --the handler raises, or turns the request down--> a receipt is rolled back
                |--the response reaches the view's edge-------------> it is stored, or has failed
                '--an error reaches the view's edge-----------------> a 4xx is stored; the rest fail

A receipt is rolled back at once, so that the view's own hooks can still use the database.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import transaction

from .._engine import commit_hooks, duplicates, modes, settling, transactions
from .._engine.attempt import Attempt, Completed
from .._engine.backends import store_for
from .._engine.steps import Steps
from .._engine.store import Store
from ..exceptions import Retryable, Unavailable
from . import statements
from .adapter import DJANGOS_CLIENT_ERRORS, Adapter, Surroundings
from .atomic_requests import RequestTransactions
from .keeping import Keeper

_COME_BACK_LATER = (408, 425, 429)


class ProtectedRun:
    def __init__(
        self, adapter: Adapter, attempt: Attempt, requests: RequestTransactions, is_inner: bool
    ) -> None:
        """`is_inner` says that another view has called this one, and that its key covers both."""
        self._adapter = adapter
        self._policy = adapter.required_policy
        self._attempt = attempt
        self._request_transactions = requests
        self._is_inner = is_inner
        self.is_open = False
        self.is_receipt = self._policy.mode == "receipt"
        self.alias = ""
        # What the handler raised, or else the status that it returned.
        self.error: Exception | None = None
        self._status = 0
        self._mode = ExitStack()
        # None without a key.
        self._store: Store | None = None
        # Those of a resumable attempt. Unlike `attempt.services.steps`, they outlast the mode.
        self._steps: Steps | None = None
        self._savepoints: dict[str, transactions.Savepoint] = {}
        self._writes = statements.LastingWrites()

    @property
    def has_key(self) -> bool:
        return self._store is not None

    @property
    def has_ended(self) -> bool:
        """If so, a second run of the handler would not be what this run answers for."""
        if self.is_open:
            return self.error is not None
        return self.has_key

    @property
    def _has_no_effect(self) -> bool:
        return self._attempt.innermost.work.no_effect

    # Entering the mode

    def enter_with_key(self) -> None:
        """Raises the attempt's refusal, or `Completed` if the caller is to get a replay."""
        attempt = self._attempt
        self.alias = attempt.operation.alias
        self._store = store_for(attempt)
        if not self.is_receipt:
            self._commit_before_claim()
        shared = self._request_transactions.hand_over if self._can_share_transaction() else None
        try:
            mode = modes.claim(self._store, shared)
        except Completed:
            duplicates.replay(attempt, status_suffices=self._policy._status_suffices)
            raise
        self._open(mode)
        self._steps = attempt.services.steps
        if self._steps and self._adapter.is_async:
            # On the event loop, `downstream_key()` could not commit a doubt.
            self._steps.doubt.keep_present_deadline()
        if not self.is_receipt:
            # The handler's writes commit before the outcome is stored.
            self._mode.push(self._request_transactions.end)
        if self._policy.mode == "reservation":
            self._begin_handlers_transactions()
        attempt.origin.before_handler()
        attempt.work.begin()

    def enter_without_key(self, alias: str) -> None:
        """Nothing is stored, but a receipt's writes are still all or nothing."""
        self.alias = alias
        mode = ExitStack()
        if self._can_share_transaction():
            mode.push(self._request_transactions.hand_over())
        else:
            mode.enter_context(transaction.atomic(self.alias))
        self._open(mode)
        self._savepoints = {self.alias: transactions.savepoint(self.alias)}

    def _open(self, mode: ExitStack) -> None:
        self.is_open = True
        self._mode.callback(self._mark_closed)
        self._mode.push(mode)
        if self.is_receipt and self._policy.commit_client_errors is None:
            self._mode.enter_context(self._writes.watching(self.alias))

    def _mark_closed(self) -> None:
        self.is_open = False

    def _can_share_transaction(self) -> bool:
        """A receipt needs no savepoint if its rollback would take no other code's work along."""
        aliases = self._request_transactions.open_aliases
        if not (self.is_receipt and self.alias in aliases) or self._is_left_to_django():
            return False
        return not any(map(statements.has_written, aliases))

    def _is_left_to_django(self) -> bool:
        """Decorators share the request's transaction, so it must end after they have returned.

        Not with several databases: Django might commit the receipt, and then fail on another.
        """
        requests = self._request_transactions
        if not requests.are_adopted or len(requests.open_aliases) != 1:
            return False
        return self._adapter.surroundings is Surroundings.DECORATORS

    def _commit_before_claim(self) -> None:
        """The key must commit before the handler, and so must whatever came before the key."""
        for alias in self._request_transactions.open_aliases:
            statements.require_nothing_held(alias, self._adapter.view_name)
        with self._attempt.unavailable_if_transient():
            self._request_transactions.end()

    def _begin_handlers_transactions(self) -> None:
        with self._ending_on_error(), self._attempt.unavailable_if_transient():
            self._request_transactions.begin()
            for alias in self._request_transactions.open_aliases:
                self._savepoints[alias] = transactions.savepoint(alias)

    # The handler has ended, and the view's hooks are about to run

    def raised(self, error: Exception) -> None:
        """Raises the attempt's refusal, if that is what the client is to get."""
        self.error = error
        can_end_now = self.is_open and not self._adapter.is_on_loop
        if can_end_now and (self.is_receipt or self.ends_in_refusal(error)):
            self._fail(error)

    def returned(self, status: int) -> None:
        self.error = None
        self._status = status
        if not self.is_open or self._adapter.is_on_loop:
            return
        if status < 400 and self.has_key:
            self._attempt.origin.after_handler()
        if (
            self.is_receipt
            and not self._commits(status)
            and not self._needs_commit_client_errors(status)
        ):
            self._roll_back(status)
            self._request_transactions.begin()

    # At the view's edge

    def finish(self, response: Any) -> Any:
        """Leave the mode. Gives the response to send, or raises the attempt's refusal."""
        with self._leaving():
            if self.is_open:
                response = self._settle(response)
            if self.error and self.hides_effects(self.error) and response.status_code < 500:
                raise self.error
        if self.is_receipt and self.has_key and self._attempt.ending.is_stored:
            self._commit_request()
        return response

    def let_escape(self, error: BaseException) -> None:
        """Leave the mode with an error that the view has not answered, and raise it."""
        with self._leaving():
            if not (self.is_open and isinstance(error, Exception)):
                raise error
            if self.is_final(error) and isinstance(error, DJANGOS_CLIENT_ERRORS):
                self._store_djangos_answer(error)
            else:
                self._fail(error)
            raise error

    def _settle(self, response: Any) -> Any:
        if self.error and not self.is_final(self.error):
            if not self.is_receipt:
                self._request_transactions.end()  # The view has answered, so Django would commit.
            self._fail(self.error)
            return response
        if not self._is_inner:
            self._adapter.validate(response)
        if self.error:
            status = 400  # It is a client error, whatever status the exception handler gave it.
        else:
            status = max(self._status, getattr(response, "status_code", 200))
        if self.is_receipt:
            return self._settle_receipt(response, status)
        return self._settle_reservation(response, status)

    def _settle_receipt(self, response: Any, status: int) -> Any:
        if self._needs_commit_client_errors(status):
            raise ImproperlyConfigured(
                f"{self._adapter.view_name} wrote to the database and then returned a {status}. "
                "Give its policy commit_client_errors=True to keep such writes, as for a count of "
                "wrong PINs, or commit_client_errors=False to roll them back."
            )
        if not self._commits(status):
            self._roll_back(status)
            return response
        if not self._is_inner:
            response = self._keep(response)  # Rendering can run the project's code too.
        self._require_writes_intact(status)
        return response

    def _settle_reservation(self, response: Any, status: int) -> Any:
        """Also a resumable operation's."""
        self._require_writes_intact(status)
        self._request_transactions.end()
        self._request_transactions.note_rollback_on(response)
        response = self._keep(response)
        if 400 <= status < 500:
            self._attempt.work.mark_client_error()
        # The retry that such a status asks for must resume, and not get that status again.
        asks_to_retry = self._steps and response.status_code in _COME_BACK_LATER
        if status >= 500 or asks_to_retry:
            self._attempt.work.failed(f"HTTP {max(status, response.status_code)}")
        return response

    def _keep(self, response: Any) -> Any:
        keeper = self._keeper()
        response = self._adapter.keep(response, keeper)
        if self.has_key:
            self._attempt.work.returned(keeper.result)
        return response

    def _store_djangos_answer(self, error: Exception) -> None:
        self._request_transactions.roll_back()
        keeper = self._keeper()
        keeper.keep_error(error)
        self._attempt.work.mark_client_error()
        self._attempt.work.returned(keeper.result)
        self._mode.close()

    def _keeper(self) -> Keeper:
        if self._store is None:
            return Keeper(self._adapter)
        command_id = self._attempt.command_id if self.is_receipt else None
        return Keeper(self._adapter, command_id, amend=partial(settling.amend, self._store))

    def _commit_request(self) -> None:
        """A receipt's savepoint is not yet a commit, and only here can its failure be a 503."""
        if self._request_transactions.open_aliases and not self._is_left_to_django():
            with self._attempt.unavailable_if_transient():
                self._request_transactions.end()

    # What an ending means

    def is_final(self, error: Exception) -> bool:
        """Whether the response to it is to be stored."""
        if self.is_receipt or not self.is_open:
            return False
        return self._adapter.is_client_error(error) and not self.hides_effects(error)

    def ends_in_refusal(self, error: Exception) -> bool:
        if self._is_inner:
            return False
        if error is self._attempt.ending.refusal or (self._steps and self._steps.refusal):
            return True
        # An inner call asks for a retry. After a reservation, none would run.
        return isinstance(error, Retryable) and self._policy.mode != "reservation"

    def hides_effects(self, error: Exception) -> bool:
        """Whether a 4xx for it would tell the client to use a new key, though writes stand."""
        if self._steps and self._steps.may_have_effects:
            return True
        return commit_hooks.raised_by_commit_hook(error)

    def _commits(self, status: int) -> bool:
        """Whether a receipt's handler that returned this status meant its writes to stand."""
        if self._has_no_effect or status >= 500:
            return False
        if status < 400:
            return True
        is_doomed = transactions.is_rollback_only(self.alias)
        return bool(self._policy.commit_client_errors) and not is_doomed

    def _needs_commit_client_errors(self, status: int) -> bool:
        """Whether a rollback would undo, in silence, what the unprotected view would have kept."""
        if not (400 <= status < 500 and self._writes.would_last):
            return False
        is_given_up = self._has_no_effect or transactions.is_rollback_only(self.alias)
        return not is_given_up

    def _require_writes_intact(self, status: int) -> None:
        """A success must not be stored for writes that are about to roll back, or have."""
        if status >= 400 or self._attempt.work.no_effect:
            return
        if self._request_transactions.are_doomed:
            raise transactions.marked_for_rollback()
        for alias in {*self._savepoints, *self._request_transactions.open_aliases}:
            transactions.require_intact(alias, self._savepoints.get(alias))

    # Leaving the mode

    def _roll_back(self, status: int) -> None:
        if self.has_key:
            self._attempt.work.failed(f"HTTP {status}")
        else:
            transaction.set_rollback(True, self.alias)
        self._mode.close()

    def _fail(self, error: Exception) -> None:
        """Raises the attempt's refusal, if that is what the error amounts to."""
        transactions.explain_durable_block(error)
        if self.has_key and self._adapter.is_client_error(error):
            self._attempt.work.mark_client_error()
        self._mode.__exit__(type(error), error, error.__traceback__)
        if not self.ends_in_refusal(error):
            return
        if error is self._attempt.ending.refusal:
            raise error
        raise self._attempt.refuse(Unavailable) from error

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        with ExitStack() as on_error:
            on_error.push(self._mode)
            yield
            on_error.pop_all()

    @contextmanager
    def _leaving(self) -> Iterator[None]:
        """Ends the mode. If writes may stand, no error leaves it as a client error."""
        try:
            with self._mode:
                yield
        except Exception as error:
            if self._is_blocked() or self.hides_effects(error):
                raise self._adapter.as_failure(error)  # noqa: B904 (it is chained already)
            raise

    def _is_blocked(self) -> bool:
        if self.is_receipt or not self.has_key or not self._attempt.work.has_begun:
            return False
        ending = self._attempt.ending
        return not (ending.is_stored or ending.had_no_effect)
