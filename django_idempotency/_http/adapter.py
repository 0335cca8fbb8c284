"""One request to one view, as its framework sees them. The defaults are Django's own ways."""

from __future__ import annotations

import copy
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any

from django.core import exceptions
from django.http import Http404, HttpResponse
from django.http.multipartparser import MultiPartParserError

from .._text import dotted_name
from . import atomic_requests, bodies, fingerprints, refusals, stored_responses
from .headers import header
from .policy import Entry, Policy
from .stored_responses import StoredResponse

if TYPE_CHECKING:
    from .keeping import Keeper

# The exceptions that Django itself answers with a 4xx.
DJANGOS_CLIENT_ERRORS = (
    Http404,
    MultiPartParserError,
    exceptions.BadRequest,
    exceptions.PermissionDenied,
    exceptions.SuspiciousOperation,
)


class Surroundings(Enum):
    """What stands between Django's handler and the view's edge."""

    # Nothing, or only those of Django's decorators that touch no data, such as `login_required`.
    ONLY_DJANGO = auto()
    # The project's decorators, which may change the response or share the request's transaction.
    DECORATORS = auto()
    # The view is not the routed one: another view, or a test, has called it.
    CALLER = auto()


class Adapter:
    # Under ninja, an operation's `auth` alone says who is calling.
    auth_names_caller = False
    is_async = False
    # The view's hooks are async too. They run on the event loop, where no transaction can be ended.
    is_on_loop = False
    # The request's scope is one that any anonymous visitor has.
    is_guest = False

    def __init__(self, view: Any, request: Any, entry: Entry | None, callback: Any) -> None:
        """`view` is an instance or a function, and `callback` stands for it if it has no route."""
        self.view = view
        self.entry = entry
        self.policy = entry.current_policy() if entry else None
        # The framework's request, and Django's. They differ only under DRF.
        self.request = request
        self.http_request = request
        self.routed = request.resolver_match.func if request.resolver_match else None
        self.callback = callback

    @property
    def required_policy(self) -> Policy:
        assert self.policy, "Only a request that has a policy gets past its claim."
        return self.policy

    @property
    def view_name(self) -> str:
        if self.http_request.resolver_match:
            return self.http_request.resolver_match.view_name
        return f"{self.view.__module__}.{getattr(self.view, '__name__', type(self.view).__name__)}"

    @cached_property
    def surroundings(self) -> Surroundings:
        return self.find_surroundings() if self.routed else Surroundings.CALLER

    def find_surroundings(self) -> Surroundings:
        raise NotImplementedError

    def atomic_aliases(self) -> list[str]:
        """The databases on which the project wants a transaction around this view."""
        return atomic_requests.aliases_for(self.routed or self.callback)

    def may_be_protected(self) -> bool:
        """False for a request that, by its headers alone, will run just as if unprotected."""
        policy = self.policy
        if policy is None:
            return False
        key_header = policy.dialect.key_header
        if policy.mode == "receipt" or policy.required or policy.key_from or key_header is None:
            return True
        return header(self.http_request, key_header) is not None

    def require_no_fault(self) -> None:
        if self.entry and self.entry.faults:
            raise self.entry.faults[0].as_exception(self.view_name)

    # Who asks for what

    def caller(self) -> tuple[Any, Any]:
        """The user and the credential."""
        return getattr(self.request, "user", None), getattr(self.request, "auth", None)

    def caller_so_far(self) -> tuple[Any, Any]:
        """The same, but without authenticating anyone whom the view has not."""
        return self.caller()

    def require_user_if_by_route(self) -> None:
        """`protect` cannot know a scope for a caller who is no user, such as a guest."""
        if not (self.entry and self.entry.by_route):
            return
        is_user = getattr(self.request.user, "is_authenticated", False)
        if not is_user and self.request.auth is None:
            raise exceptions.ImproperlyConfigured(
                f"{self.view_name}: protect() covers this route, which admits callers who are not "
                "users. Their keys cannot be told apart, and a login must never be replayed. "
                "Exclude the route, or put @idempotent on its view, with a scope that names its "
                "callers."
            )

    def key_from(self, request: Any) -> object:
        key_from = self.required_policy.key_from
        assert key_from
        # A body that was cut before its key must not pass for one without a key.
        with bodies.whole_if_read(self.http_request):
            return key_from(request)

    def fingerprinter(self) -> fingerprints.Fingerprinter:
        return fingerprints.Fingerprinter(self.request)

    def secret_names(self) -> list[str]:
        """Those given to `sensitive_post_parameters`, whether or not that has run yet."""
        marked = getattr(self.http_request, "sensitive_post_parameters", ())
        names = [marked] if isinstance(marked, str) else list(marked)
        return names + (self.entry.secret_names if self.entry else [])

    # Errors

    def as_bad_request(self, error: bodies.UnusableBody) -> Exception:
        return error

    def is_client_error(self, error: Exception) -> bool:
        return isinstance(error, DJANGOS_CLIENT_ERRORS + self.required_policy.client_errors)

    def as_failure(self, error: Exception) -> Exception:
        """The error in a form that no client can take for "nothing happened"."""
        if not self.is_client_error(error):
            return error
        failure = RuntimeError(f"{dotted_name(error)} was raised after writes had committed.")
        failure.__cause__ = error
        return failure.with_traceback(error.__traceback__)

    # The view's object

    def looks_up_object(self) -> bool:
        return False

    def copy_of_view(self) -> Any:
        """To ask after the handler, as fresh as a replay's view would be."""
        fresh = copy.copy(self.view)
        fresh.kwargs = dict(self.view.kwargs)
        return fresh

    def bring_up_to_date(self, fresh_view: Any) -> None:
        """Give the copy what the handler has taken from the request for good."""

    def is_not_found(self, error: Exception) -> bool:
        return isinstance(error, Http404 | exceptions.ObjectDoesNotExist)

    # Responses

    def validate(self, response: Any) -> None:
        """Raise unless what the view returned can be stored."""

    def has_own_meta(self, response: Any) -> bool:
        """Whether `meta` is a field of the user's data, so that a client would send it back."""
        return False

    def keep(self, response: Any, keeper: Keeper) -> Any:
        """Give the keeper what a retry is to get, and return the response to send."""
        return keeper.keep(response)

    def stand_in(self, status: int) -> Any:
        """What the view's own hooks get in place of a replay, or of a refusal."""
        return HttpResponse(status=status)

    def replay(self, stored: StoredResponse, command_id: str) -> Any:
        return stored_responses.as_bytes(stored, self.http_request)

    def hooks_shape_refusals(self) -> bool:
        """Whether the view's own hooks get a refusal itself, and may change it."""
        return True

    def refusal_response(self, refusal: refusals.Refusal, cause: BaseException | None) -> Any:
        return refusals.response(refusal, self.required_policy.dialect, self.http_request)

    def made_ready(self, response: Any) -> Any:
        """For a response that is made at the edge, when the view's hooks have run already."""
        return response
