"""Django REST framework's views. The key is claimed at the end of `initial`."""

import copy
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, transaction
from rest_framework import exceptions
from rest_framework.generics import GenericAPIView
from rest_framework.response import Response

from .._http import bodies, fingerprints, refusals, stored_responses
from .._http.adapter import Adapter, Surroundings
from .._http.exchange import Exchange, Stage
from .._http.keeping import Keeper
from .._http.policy import Entry
from .._http.stored_responses import FinalResponse, StoredResponse
from . import drf_bodies, drf_responses, protection, surroundings
from .tables import Table

_DUPLICATE = exceptions.ErrorDetail("This request is a duplicate.", "idempotency_duplicate")


class Protection(protection.Protection):
    """The key is claimed once `initial` has run all of the project's checks."""

    def __init__(self, view: Any) -> None:
        super().__init__(view)
        self.own_initial = view.initial
        self.own_handle_exception = view.handle_exception
        self.own_finalize_response = view.finalize_response
        vars(view).update(
            initial=self.initial,
            handle_exception=self.handle_exception,
            finalize_response=self.finalize_response,
        )

    def exchange_for(self, request: Any, table: Table) -> Exchange:
        entry = table.served.get(request.method)
        return DrfExchange(DrfAdapter(self.view, request, entry, table.callback))

    def initial(self, request: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self.own_initial(request, *args, **kwargs)
        name = request.method.lower()
        if self.exchange and name in self.view.http_method_names and hasattr(self.view, name):
            self._require_same_policy()
            self.exchange.adapter.request = request
            self.exchange.claim()
        return result

    def handle_exception(self, error: Exception) -> Any:
        if self.exchange is None:
            return self.own_handle_exception(error)
        return self.exchange.handle_error(error, self.own_handle_exception)

    def finalize_response(self, request: Any, response: Any, *args: Any, **kwargs: Any) -> Any:
        if self.exchange:
            self.exchange.handler_returned(response)
        return self.own_finalize_response(request, response, *args, **kwargs)

    def _require_same_policy(self) -> None:
        assert self.table
        given = self.table.initkwargs.get("idempotency_policy")
        if vars(self.view).get("idempotency_policy", given) is not given:
            raise ImproperlyConfigured(
                f"{type(self.view).__name__} sets idempotency_policy during a request, which is "
                "too late. Set it on the class or in as_view(), or decorate the method."
            )


class DrfExchange(Exchange):
    """A handler may call `handle_exception` or `finalize_response` itself, and then go on."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self._answer_to_error: Any = None
        self._is_rolled_back = False
        self._doomed_writes = ExitStack()

    def serve(self, call: Callable[[], Any]) -> Any:
        def call_and_drop_doomed_writes() -> Any:
            with self._doomed_writes:
                return call()

        return super().serve(call_and_drop_doomed_writes)

    def handle_error(self, error: Exception, answer: Callable[[Exception], Any]) -> Any:
        was_open = self._has_open_receipt()
        self._answer_to_error = super().handle_error(error, answer)
        if self.protected and was_open and not self._has_open_receipt():
            self._is_rolled_back = True
            self._doom_further_writes(self.protected.alias)
        return self._answer_to_error

    def _doom_further_writes(self, alias: str) -> None:
        """Roll back what the handler writes until `finalize_response` gets the error's response."""
        with suppress(Error):  # If the database is down, nothing can be written anyway.
            self._doomed_writes.enter_context(transaction.atomic(alias))
            transaction.set_rollback(True, alias)

    def handler_returned(self, response: Any) -> None:
        if response is self._answer_to_error:
            self._doomed_writes.close()
            return
        if self._is_rolled_back:
            raise transaction.TransactionManagementError(
                "The handler went on after handle_exception() or finalize_response() had rolled "
                "its receipt back. Raise the error, or return the response."
            )
        was_open = self._has_open_receipt()
        super().handler_returned(response)
        self._is_rolled_back = was_open and not self._has_open_receipt()

    def _has_open_receipt(self) -> bool:
        return bool(self.protected and self.protected.is_receipt and self.protected.is_open)


class HandlerExchange(DrfExchange):
    """For a decorated handler whose view's dispatch is not ours, as below `@api_view`.

    The response has to be finalised before it is stored, and DRF cannot be told that this is done.
    So the step that it would repeat is shadowed on this request's own instance of the view.
    """

    def __init__(self, view: Any, request: Any, entry: Entry | None, callback: Any) -> None:
        adapter = HandlerAdapter(view, request._request, entry, callback)
        adapter.request = request
        super().__init__(adapter)
        self._has_finalised = False

    def run(self, handler: Callable[[], Any]) -> Any:
        view = self.adapter.view
        if self.key_owner or not self.adapter.may_be_protected():
            return super().run(handler)
        try:
            finished = self.serve(partial(self._respond, handler))
        except Exception as error:
            view.headers.update(self.id_headers())
            if self._answer_to_error is not None:
                view.handle_exception = _reraise  # It has had this error, and its answer was wrong.
            elif self.protected and self.protected.hides_effects(error):
                view.handle_exception = partial(_answer_as_failure, view.handle_exception)
            raise
        if self._has_finalised:
            view.response = finished
            view.finalize_response = partial(_finalize_unless, finished, view.finalize_response)
        return finished

    def _respond(self, handler: Callable[[], Any]) -> Any:
        view = self.adapter.view
        try:
            self.claim()
            response = handler()
        except Exception as error:
            # The answer to a reservation's client error is what a retry is to get.
            is_kept = self.protected and not self.protected.is_receipt and self.protected.is_open
            is_answered_here = is_kept and self.adapter.is_client_error(error)
            if not (is_answered_here or self.stage is Stage.TURNED_AWAY):
                raise
            response = self.handle_error(error, view.handle_exception)
        self.handler_returned(response)
        self._has_finalised = True
        request = self.adapter.request
        view.response = view.finalize_response(request, response, *view.args, **view.kwargs)
        return view.response


def _reraise(error: Exception) -> None:
    raise error


def _answer_as_failure(handle_exception: Callable[[Exception], Any], error: Exception) -> Any:
    response = handle_exception(error)
    if response.status_code < 500:
        raise error
    return response


def _finalize_unless(
    finished: Any, finalize: Any, request: Any, response: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return response if response is finished else finalize(request, response, *args, **kwargs)


class DrfAdapter(Adapter):
    def find_surroundings(self) -> Surroundings:
        return surroundings.of_class(self.view, self.routed)

    def caller(self) -> tuple[Any, Any]:
        return self.request.user, self.request.auth

    def caller_so_far(self) -> tuple[Any, Any]:
        return self.caller() if "_user" in vars(self.request) else (None, None)

    def key_from(self, request: Any) -> object:
        drf_bodies.pick_and_guard_parser(request)
        return super().key_from(request)

    def fingerprinter(self) -> fingerprints.Fingerprinter:
        return drf_bodies.Fingerprinter(self.request)

    def as_bad_request(self, error: bodies.UnusableBody) -> Exception:
        return exceptions.ParseError(str(error))

    def is_client_error(self, error: Exception) -> bool:
        is_4xx = isinstance(error, exceptions.APIException) and 400 <= error.status_code < 500
        return is_4xx or super().is_client_error(error)

    def looks_up_object(self) -> bool:
        view = self.view
        if not isinstance(view, GenericAPIView):
            return False
        has_lookup = (view.lookup_url_kwarg or view.lookup_field) in view.kwargs
        return has_lookup or getattr(view, "detail", None) is True

    def copy_of_view(self) -> Any:
        fresh = super().copy_of_view()
        fresh.request = copy.copy(self.request)
        return fresh

    def bring_up_to_date(self, fresh_view: Any) -> None:
        # The body can be parsed only once. Take that from the handler, but nothing that it added.
        own = vars(fresh_view.request)
        own.update({name: value for name, value in vars(self.request).items() if name in own})

    def is_not_found(self, error: Exception) -> bool:
        is_404 = isinstance(error, exceptions.APIException) and error.status_code == 404
        return is_404 or super().is_not_found(error)

    def has_own_meta(self, response: Any) -> bool:
        data: Any = getattr(response, "data", None)
        if hasattr(data, "serializer"):
            return "meta" in getattr(data.serializer, "fields", ())
        # A handler may have copied its serializer's data into a dictionary of its own.
        has_meta = isinstance(data, dict) and "meta" in data
        return has_meta and _has_meta_field(getattr(self.view, "serializer_class", None))

    def keep(self, response: Any, keeper: Keeper) -> Any:
        return drf_responses.keep(response, keeper)

    def stand_in(self, status: int) -> Any:
        return Response({"detail": _DUPLICATE}, status=status, exception=True)

    def replay(self, stored: StoredResponse, command_id: str) -> Any:
        if stored.data:
            return drf_responses.replay(stored, command_id, self.view, self.request)
        return stored_responses.as_bytes(stored, self.http_request, FinalResponse)

    def hooks_shape_refusals(self) -> bool:
        dialect = self.required_policy.dialect
        return not (dialect.refusal_body or dialect._refusal_template)

    def refusal_response(self, refusal: refusals.Refusal, cause: BaseException | None) -> Any:
        if not self.hooks_shape_refusals():
            return super().refusal_response(refusal, cause)
        error = exceptions.APIException(refusals.default_body(refusal), refusal.code)
        error.status_code = refusal.status
        error.default_code = refusal.code
        error.__cause__ = cause
        return type(self.view).handle_exception(self.view, error)

    def made_ready(self, response: Any) -> Any:
        if isinstance(response, Response):
            drf_responses.set_renderer(response, self.view, self.request)
        return response


class HandlerAdapter(DrfAdapter):
    def find_surroundings(self) -> Surroundings:
        return surroundings.of_method(self.view, self.routed)


def _has_meta_field(serializer_class: Any) -> bool:
    """By the class alone, since making an instance would run the project's code."""
    model = getattr(getattr(serializer_class, "Meta", None), "model", None)
    return "meta" in getattr(serializer_class, "_declared_fields", ()) or hasattr(model, "meta")
