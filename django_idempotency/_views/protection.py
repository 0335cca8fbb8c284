"""The hooks on one instance of a protected class. Each framework adds its own to `dispatch`."""

from functools import partial
from typing import Any

from .._http.exchange import Exchange
from .tables import Table, table_of_instance


class Protection:
    """An instance's attributes come before all its classes', so these hooks are the outermost."""

    def __init__(self, view: Any) -> None:
        self.view = view
        # `protect` gives the route's. Otherwise it is the class's, from the first `dispatch` on.
        self.table: Table | None = None
        # None outside `dispatch`, since a test may call the other hooks by themselves.
        self.exchange: Exchange | None = None
        self._own_dispatch = view.dispatch
        vars(view)["dispatch"] = self.dispatch

    def dispatch(self, request: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.table = self.table or table_of_instance(self.view)
        own_dispatch = partial(self._own_dispatch, request, *args, **kwargs)
        earlier = self.exchange  # A handler may call `dispatch` again.
        self.exchange = self.exchange_for(request, self.table)
        if self.table.is_async:
            return self._aserve(self.exchange, own_dispatch, earlier)
        try:
            return self.exchange.serve(own_dispatch)
        finally:
            self.exchange = earlier

    async def _aserve(self, exchange: Exchange, dispatch: Any, earlier: Exchange | None) -> Any:
        try:
            return await exchange.aserve(dispatch)
        finally:
            self.exchange = earlier

    def exchange_for(self, request: Any, table: Table) -> Exchange:
        raise NotImplementedError

    def guards(self, name: str) -> bool:
        """Whether the key is claimed by a wrapper around the handler of this name."""
        return False
