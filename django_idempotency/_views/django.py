"""Django's own function and class views. The protection goes around a handler."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponseBase
from django.views.generic.detail import SingleObjectMixin
from django.views.generic.edit import BaseCreateView

from .._http.exchange import Exchange, serving
from . import protection
from .tables import Table


class DjangoExchange(Exchange):
    # The exchange of an async class's `dispatch`, whose transactions the handler may end.
    dispatch: Exchange | None = None

    def begin_request(self) -> None:
        if self.dispatch and self.dispatch.transactions.aliases:
            self.transactions = self.dispatch.transactions
        else:
            super().begin_request()

    def validate_response(self, response: Any) -> Any:
        request = self.request
        if self.holder or not self.mode:
            return response
        # DRF leaves its user and its `auth` on Django's request too.
        if (
            self.holds_key
            and self.reading.is_guest
            and hasattr(request, "auth")
            and (request.auth is not None or getattr(request.user, "is_authenticated", False))
        ):
            raise ImproperlyConfigured(
                f"{self.view_name} calls a DRF view that authenticates inside the protection, "
                "so all its callers would share their keys. Decorate the DRF view instead."
            )
        if not isinstance(response, HttpResponseBase):
            raise ValueError(
                f"The view {self.view_name} returned {type(response).__name__}, not an "
                "HttpResponse. A decorator that makes the response belongs below @idempotent."
            )
        return response

    def looks_up_object(self) -> bool:
        view = self.view
        if not isinstance(view, SingleObjectMixin):
            return False
        if type(view).get_object is not SingleObjectMixin.get_object:
            return True
        # In the URL of a view that creates, the pk is that of a parent.
        names = set() if isinstance(view, BaseCreateView) else set(self.view.kwargs)
        return view.pk_url_kwarg in names or view.slug_url_kwarg in names


class Protection(protection.Protection):
    """The handlers claim the key, once every mixin's `dispatch` has run."""

    def __init__(self, view: Any) -> None:
        super().__init__(view)
        self._guarded: set[str] = set()

    def serve(self, table: Table, request: Any, dispatch: Any) -> Any:
        self._guard_handlers(table)
        if table.is_async:
            return Exchange(self.view, request, None, table.callback).aserve(dispatch)
        entry = table.served.get(request.method)
        return DjangoExchange(self.view, request, entry, table.callback).serve(dispatch)

    def guards(self, name: str) -> bool:
        return name in self._guarded and bool(self.table and self.table.policy(name.upper()))

    def _guard_handlers(self, table: Table) -> None:
        for name in {method.lower() for method in table.served} - self._guarded:
            handler = getattr(self.view, name, None)
            if callable(handler):
                vars(self.view)[name] = _claiming(self.view, handler, table)
            self._guarded.add(name)


def _claiming(view: Any, handler: Callable[..., Any], table: Table) -> Callable[..., Any]:
    is_async = iscoroutinefunction(handler)

    def claiming(request: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(handler, request, *args, **kwargs)
        outer, entry = serving.get(), table.entries.get(request.method)
        outer = outer if outer and outer.view is view else None
        if outer and outer.has_claimed:  # As `put` calls `post`.
            outer.require_still_protected()
            return call()
        if outer and outer.entry is entry and not is_async:
            outer.request = request
            return outer.around_handler(call)
        exchange = DjangoExchange(view, request, entry, table.callback)
        exchange.dispatch = outer
        return exchange.arun(call) if is_async else exchange.run(call)

    async def aclaiming(*args: Any, **kwargs: Any) -> Awaitable[Any]:
        return await claiming(*args, **kwargs)

    return wraps(handler)(aclaiming if is_async else claiming)
