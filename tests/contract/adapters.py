"""The table of adapters. Each entry makes a protected view of a handler, in its own framework.

A handler takes the request, and returns a Django response or, for data that the framework is to
render, DRF's `Response`. Every view takes all write methods and an optional `rest` from its URL.
Before the protection it answers 401 to an unknown caller, and 429 if `is_throttled`.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import adrf.views
from asgiref.sync import sync_to_async
from django.core.exceptions import BadRequest
from django.http import HttpResponse
from django.template.response import SimpleTemplateResponse
from django.utils.decorators import method_decorator
from django.views import View
from ninja.errors import HttpError
from ninja.renderers import BaseRenderer
from ninja.throttling import BaseThrottle as BaseNinjaThrottle
from rest_framework.authentication import TokenAuthentication
from rest_framework.exceptions import AuthenticationFailed, ValidationError
from rest_framework.renderers import JSONRenderer
from rest_framework.response import Response
from rest_framework.throttling import BaseThrottle
from rest_framework.views import APIView
from rest_framework_simplejwt.authentication import JWTAuthentication

from django_idempotency import idempotent
from tests.support.ninja import new_api, view_of, with_status

METHODS = ("post", "put", "patch", "delete")
AUTHENTICATORS = [TokenAuthentication, JWTAuthentication]


@dataclass(frozen=True)
class Adapter:
    # (handler, policy) -> a view, or a view class.
    protect: Callable
    # Makes the framework's own exception for a 400.
    bad_request: Callable = BadRequest
    # False where Django itself refuses to serve the view under ATOMIC_REQUESTS.
    allows_atomic_requests: bool = True
    # Its checks are a decorator around the view.
    is_decorated: bool = False

    @property
    def is_ninja(self):
        return self.protect in (ninja, async_ninja)


def user_of(request):
    with suppress(AuthenticationFailed):
        for authenticator in AUTHENTICATORS:
            if found := authenticator().authenticate(request):
                return found[0]
    return None


def is_throttled(request):
    return "X-Throttled" in request.headers


class Throttle(BaseThrottle):
    def allow_request(self, request, view):
        return not is_throttled(request)


def drf(handler, policy):
    methods = dict.fromkeys(METHODS, lambda self, request, **kwargs: handler(request))
    checks = {"authentication_classes": AUTHENTICATORS, "throttle_classes": [Throttle]}
    return idempotent(policy)(type("X", (APIView,), {**methods, **checks}))


class LateJsonResponse(SimpleTemplateResponse):
    @property
    def rendered_content(self):
        return JSONRenderer().render(self.context_data)


def for_django(response):
    """Data becomes a response that is rendered late, as a template's is."""
    if not isinstance(response, Response):
        return response
    late = LateJsonResponse(None, response.data, status=response.status_code)
    late.cookies = response.cookies
    for name, value in {**response.headers, "Content-Type": "application/json"}.items():
        late[name] = value
    return late


def django_checks(view):
    @wraps(view)
    def checked(request, *args, **kwargs):
        request.user = user_of(request)
        if request.user is None or is_throttled(request):
            return HttpResponse(status=429 if request.user else 401)
        return view(request, *args, **kwargs)

    return checked


def django_function(handler, policy):
    return django_checks(idempotent(policy)(lambda request, **kwargs: for_django(handler(request))))


def django_class(handler, policy):
    methods = dict.fromkeys(METHODS, lambda self, request, **kwargs: for_django(handler(request)))
    return idempotent(policy)(
        method_decorator(django_checks, "dispatch")(type("X", (View,), methods))
    )


def async_checks(view):
    @wraps(view)
    async def checked(request, *args, **kwargs):
        refusal = await sync_to_async(django_checks(lambda request: None))(request)
        return refusal or await view(request, *args, **kwargs)

    return checked


def async_function(handler, policy):
    async def view(request, **kwargs):
        return for_django(await sync_to_async(handler)(request))

    return async_checks(idempotent(policy)(view))


def async_class(handler, policy):
    async def handle(self, request, **kwargs):
        return for_django(await sync_to_async(handler)(request))

    return async_checks(
        idempotent(policy)(type("X", (View,), dict.fromkeys(METHODS, handle))).as_view()
    )


def async_drf(handler, policy):
    async def handle(self, request, **kwargs):
        return await sync_to_async(handler)(request)

    checks = {"authentication_classes": AUTHENTICATORS, "throttle_classes": [Throttle]}
    members = {**dict.fromkeys(METHODS, handle), **checks}
    return idempotent(policy)(type("X", (adrf.views.APIView,), members))


class NinjaThrottle(BaseNinjaThrottle):
    def allow_request(self, request):
        return not is_throttled(request)


class StrictRenderer(BaseRenderer):
    media_type = "application/json"

    def render(self, request, data, *, response_status):
        return JSONRenderer().render(data)


def for_ninja(response, draft):
    if not isinstance(response, Response):
        return response
    draft.cookies = response.cookies
    for name, value in response.items():
        if name != "Content-Type":
            draft[name] = value
    return with_status(response.status_code, response.data)


def ninja_view(function, policy, auth):
    api = new_api(auth=auth, throttle=NinjaThrottle(), renderer=StrictRenderer())
    register = api.api_operation([*map(str.upper, METHODS)], "", response={...: Any})
    register(idempotent(policy)(function))
    return view_of(api)


def ninja(handler, policy):
    def operation(request, draft: HttpResponse):
        return for_ninja(handler(request), draft)

    return ninja_view(operation, policy, user_of)


def async_ninja(handler, policy):
    async def operation(request, draft: HttpResponse):
        return for_ninja(await sync_to_async(handler)(request), draft)

    async def auth(request):
        return await sync_to_async(user_of)(request)

    return ninja_view(operation, policy, auth)


ADAPTERS = {
    "drf": Adapter(drf, bad_request=ValidationError),
    "django_function": Adapter(django_function, is_decorated=True),
    "django_class": Adapter(django_class),
    "async_function": Adapter(async_function, is_decorated=True),
    "async_class": Adapter(async_class, is_decorated=True),
    "ninja": Adapter(ninja, bad_request=partial(HttpError, 400)),
    "async_ninja": Adapter(async_ninja, partial(HttpError, 400), allows_atomic_requests=False),
    "adrf": Adapter(async_drf, bad_request=ValidationError),
}
