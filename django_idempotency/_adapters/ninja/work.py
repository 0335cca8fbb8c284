"""An operation's handler as work, with the validation and rendering of its response."""

from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponseBase
from ninja.errors import HttpError, ValidationError

from ... import scopes
from ..._http import errors, streams
from ..._http.work import CoveredWork, ViewWork
from ..._text import is_json
from ..django.placement import require_checks_outside
from .hooks import PLACEMENT
from .views import OperationView


class NinjaWork(ViewWork):
    view: OperationView

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        require_checks_outside(self.view.function)
        handler = self.handler
        self.handler = lambda: self.view.render(handler())

    def pass_through(self) -> Any:
        self.view.headers.update(self.id_headers())
        return super().pass_through()

    def respond(self) -> HttpResponseBase:
        try:
            return super().respond()
        except streams.UnusableBody as error:
            raise HttpError(400, str(error)) from None
        finally:
            self.view.headers.update(self.id_headers())

    def caller(self) -> tuple[Any, Any]:
        if not self.view.operation.auth_callbacks:
            return super().caller()
        auth = self.request.auth
        return (auth, None) if scopes._is_user(auth) else (None, auth)

    def fingerprint(self, key_is_taken: Callable[[], bool]) -> str:
        sources = {model.__ninja_param_source__ for model in self.view.operation.models}
        if "body" in sources and is_json(self.request.META.get("CONTENT_TYPE", "")):
            streams.require_within_limit(self.request)
        return super().fingerprint(key_is_taken)

    def is_client_error(self, error: Exception) -> bool:
        if isinstance(error, HttpError) and 400 <= error.status_code < 500:
            return True
        return isinstance(error, ValidationError) or super().is_client_error(error)

    def answer(self, client_error: Exception) -> bool:
        try:
            self.response = self.view.handle(client_error)
        except errors.CLIENT_ERRORS as unhandled:
            return super().answer(unhandled)
        if settings.DEBUG and self.response.status_code == 500:
            # Ninja showed a traceback for what it would otherwise have left to Django.
            self.view.not_for_handler = client_error
            return super().answer(client_error)
        return False  # The error undoes ATOMIC_REQUESTS, as in the other frameworks.

    def as_failure(self, error: Exception) -> Exception:
        self.view.not_for_handler = super().as_failure(error)
        return self.view.not_for_handler


class CalledWork(ViewWork):
    """A decorated function on a ninja route that is not the operation's own, and holds no key."""

    def respond(self) -> Any:
        if not hasattr(self.request, scopes._AUTH_NAMES_CALLER):  # Set by a protected operation.
            raise ImproperlyConfigured(
                f"{self.view.__name__} is not protected as a django-ninja operation. {PLACEMENT}"
            )
        return CoveredWork(self.handler).respond(self.request, self.policy, self.attempt, None)
