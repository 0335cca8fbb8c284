"""One request to an operation, as a view. Importing this does not import ninja."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from django.http import HttpResponse, HttpResponseBase

from ..marks import FunctionView
from .routes import operations


class OperationView(FunctionView):
    def __init__(self, function: Callable[..., Any], operation: Any, request: Any) -> None:
        super().__init__(function)
        self.operation = operation
        self.request = request
        # For the response that ninja's exception handler makes of an error.
        self.headers: dict[str, str] = {}
        # The exception handler has seen it already, or might make a 4xx of it.
        self.not_for_handler: Exception | None = None

    def is_served_by(self, callback: Any) -> bool:
        return self.operation in operations(callback)

    @cached_property
    def _draft(self) -> HttpResponse:
        """The response that a handler can ask for as an argument, to set headers on."""
        return self.operation.api.create_temporal_response(self.request)

    def call(self, path_values: dict[str, Any]) -> Any:
        """Validate the request, and call the function with all its decorators."""
        values = self.operation._get_values(self.request, path_values, self._draft)
        return self.operation.view_func(self.request, **values)

    def render(self, result: Any) -> HttpResponseBase:
        return self.operation._result_to_response(self.request, result, self._draft)

    def handle(self, error: Exception) -> HttpResponseBase:
        """The response of the API's exception handler. Raises if it has none."""
        if error is self.not_for_handler:
            raise error
        try:
            response = self.operation.api.on_exception(self.request, error)
        except Exception as unhandled:
            self.not_for_handler = unhandled
            raise
        for name, value in self.headers.items():
            response[name] = value
        return response
