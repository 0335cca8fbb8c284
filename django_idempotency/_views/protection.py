"""The hooks on one instance of a protected class. Each framework adds its own to `dispatch`."""

from typing import Any

from .tables import Table, table_of_instance


class Protection:
    """An instance's attributes come before all its classes', so these hooks are the outermost."""

    def __init__(self, view: Any) -> None:
        self.view = view
        # `protect` gives the route's. Otherwise it is the class's, from the first `dispatch` on.
        self.table: Table | None = None
        self.own_dispatch = view.dispatch
        vars(view)["dispatch"] = self.dispatch

    def dispatch(self, request: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.table = self.table or table_of_instance(self.view)
        return self.serve(self.table, request, lambda: self.own_dispatch(request, *args, **kwargs))

    def serve(self, table: Table, request: Any, dispatch: Any) -> Any:
        raise NotImplementedError

    def guards(self, name: str) -> bool:
        """Whether the key is claimed by a wrapper around the handler of this name."""
        return False
