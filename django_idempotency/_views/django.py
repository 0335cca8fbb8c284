"""Django's own function and class views. The key is claimed just before the handler."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponseBase
from django.views import View
from django.views.generic.detail import SingleObjectMixin
from django.views.generic.edit import BaseCreateView

from .._http.adapter import Adapter, Surroundings
from .._http.exchange import Exchange
from .._http.threads import load_user
from . import protection, surroundings
from .tables import Table


class DjangoAdapter(Adapter):
    """For a function, or for a method that is the view's edge itself."""

    def find_surroundings(self) -> Surroundings:
        if isinstance(self.view, View):
            return surroundings.of_method(self.view, self.routed)
        return surroundings.of_function(self.callback, self.routed)

    def validate(self, response: Any) -> None:
        if self.is_guest and self._is_authenticated_by_drf():
            raise ImproperlyConfigured(
                f"{self.view_name} calls a DRF view that authenticates inside the protection, "
                "so all its callers would share their keys. Decorate the DRF view instead."
            )
        if not isinstance(response, HttpResponseBase):
            raise ValueError(
                f"The view {self.view_name} returned {type(response).__name__}, not an "
                "HttpResponse. A decorator that makes the response belongs below @idempotent."
            )

    def _is_authenticated_by_drf(self) -> bool:
        # DRF leaves its user and its `auth` on Django's request too.
        request = self.request
        if not hasattr(request, "auth"):
            return False
        return request.auth is not None or getattr(request.user, "is_authenticated", False)

    def looks_up_object(self) -> bool:
        view = self.view
        if not isinstance(view, SingleObjectMixin):
            return False
        if type(view).get_object is not SingleObjectMixin.get_object:
            return True
        if isinstance(view, BaseCreateView):
            return False  # In the URL of a view that creates, the pk is that of a parent.
        return view.pk_url_kwarg in self.view.kwargs or view.slug_url_kwarg in self.view.kwargs


class ClassAdapter(DjangoAdapter):
    def find_surroundings(self) -> Surroundings:
        return surroundings.of_class(self.view, self.routed)


class Protection(protection.Protection):
    """The edge is around `dispatch`. The handlers claim the key, once each mixin's has run."""

    def __init__(self, view: Any) -> None:
        super().__init__(view)
        self._guarded: set[str] = set()

    def exchange_for(self, request: Any, table: Table) -> Exchange:
        self._guard_handlers(table)
        entry = table.served.get(request.method)
        return Exchange(ClassAdapter(self.view, request, entry, table.callback))

    def guards(self, name: str) -> bool:
        return name in self._guarded and bool(self.table and self.table.policy(name.upper()))

    def _guard_handlers(self, table: Table) -> None:
        for name in {method.lower() for method in table.served} - self._guarded:
            handler = getattr(self.view, name, None)
            if callable(handler):
                vars(self.view)[name] = self._guard(handler, table)
            self._guarded.add(name)

    def _guard(self, handler: Callable[..., Any], table: Table) -> Callable[..., Any]:
        def guarded(request: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._call(partial(handler, request, *args, **kwargs), request, table)

        async def aguarded(request: Any, /, *args: Any, **kwargs: Any) -> Any:
            return await self._acall(partial(handler, request, *args, **kwargs), request, table)

        return wraps(handler)(aguarded if iscoroutinefunction(handler) else guarded)

    def _call(self, handler: Callable[[], Any], request: Any, table: Table) -> Any:
        exchange = self._handlers_exchange(request, table)
        if exchange is not self.exchange:
            return exchange.run(handler)
        if exchange.has_claimed:  # As `put` calls `post`.
            exchange.require_still_protected()
            return handler()
        try:
            exchange.claim()
            response = handler()
        except Exception as error:
            return exchange.handle_error(error, _reraise)
        exchange.handler_returned(response)
        return response

    async def _acall(self, handler: Callable[[], Any], request: Any, table: Table) -> Any:
        exchange = self._handlers_exchange(request, table)
        if exchange is not self.exchange:
            return await exchange.arun(handler)
        if exchange.has_claimed:
            exchange.require_still_protected()
            return await handler()
        if not exchange.adapter.is_on_loop:  # The request has no key, and so no thread.
            await exchange.aclaim()
            return await handler()
        try:
            await sync_to_async(load_user)(request)
            await exchange.aclaim()
            response = await handler()
        except Exception as error:
            # A refusal's page may run queries.
            return await sync_to_async(exchange.handle_error)(error, _reraise)
        exchange.handler_returned(response)
        return response

    def _handlers_exchange(self, request: Any, table: Table) -> Exchange:
        """That of `dispatch`, unless that has changed the request's method."""
        entry = table.served.get(request.method)
        if self.exchange and (self.exchange.has_claimed or self.exchange.adapter.entry is entry):
            self.exchange.adapter.request = request
            return self.exchange
        return Exchange(DjangoAdapter(self.view, request, entry, table.callback))


def _reraise(error: Exception) -> None:
    raise error
