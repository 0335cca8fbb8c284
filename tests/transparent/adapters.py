"""Builds a project's view in its framework, with or without the protection."""

import types
from functools import wraps
from typing import Any

import adrf.views
from asgiref.sync import iscoroutinefunction
from django.contrib.auth.models import User
from django.http import HttpResponseNotFound
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View
from ninja.renderers import JSONRenderer as NinjaRenderer
from rest_framework.authentication import BaseAuthentication
from rest_framework.decorators import api_view
from rest_framework.views import APIView

from django_idempotency import IdempotentMixin, Policy, idempotent, protect
from tests.support.ninja import new_api, view_of

from .handlers import make_handler
from .trace import Hook, Place

BASES = {"drf": APIView, "adrf": adrf.views.APIView, "django_class": View, "async_class": View}


def policy_for(stack):
    fields = {"scope": lambda request: "everyone"}
    if stack.is_receipt:
        commits = stack.mode == "receipt_with_client_errors"
        return Policy(mode="receipt", commit_client_errors=commits, **fields)
    return Policy(mode=stack.mode, required=stack.mode == "resumable", **fields)


def build_urlconf(project, *, placement):
    """With no placement, the view is unprotected."""
    stack = project.stack
    if stack.is_class:
        view = _class_view(project, placement)
    elif stack.is_drf:
        view = _api_view(project, placement)
    elif stack.is_ninja:
        view = _ninja_view(project, placement)
    else:
        view = _protected_at("function", _handler(project), project, placement)
    patterns = [path("x/<int:pk>/", _decorate(view, project.outside))]
    if placement == "protect":
        patterns = protect(patterns, policy_for(stack))
    urlconf = types.ModuleType("urls")
    urlconf.urlpatterns = patterns
    urlconf.handler404 = _not_found
    return urlconf


def _not_found(request, exception):
    Hook(Place.ERROR_PAGE, "handler404").note()
    return HttpResponseNotFound("Nothing is here.")


def _decorate(function, decorators):
    for decorator in reversed(decorators):
        function = decorator(function)
    return function


def _protected_at(here, target, project, placement):
    if placement != here:
        return target
    return idempotent(policy_for(project.stack))(target)


def _handler(project):
    return _decorate(make_handler(project), project.inside)


def _class_view(project, placement):
    stack = project.stack
    name = project.actions["post"] if project.actions else "post"
    members = {name: _method(project, placement), "__module__": __name__, **project.members}
    if stack.is_drf:
        members.update(_drf_members(project))
    bases = (*project.mixins, *project.last_mixins, project.base or BASES[stack.adapter])
    if placement == "mixin":
        bases = (IdempotentMixin, *bases)
        members["idempotency_policy"] = policy_for(stack)
    cls = types.new_class("Pay", bases, project.class_keywords, lambda body: body.update(members))
    cls = _decorate(cls, project.class_decorators)
    cls = _protected_at("class", cls, project, placement)
    if project.actions:
        return cls.as_view(project.actions)
    return cls.as_view()


def _method(project, placement):
    handler = make_handler(project)

    def post(self, request, **kwargs):
        _look_up_object(self)
        return handler(request)

    async def async_post(self, request, **kwargs):
        return await handler(request)

    method = async_post if project.stack.is_async else post
    method.__name__ = project.actions["post"] if project.actions else "post"
    if project.inside:
        method = _decorate_method(method, project.inside)
    method = _protected_at("method", method, project, placement)
    method = _protected_at("decorated_handler", method, project, placement)
    if project.stack.is_handler_only:
        # Under any other decorator, `@idempotent` never learns which class it is in.
        method = _decorate_method(method, project.above)
    return method


def _look_up_object(view):
    if hasattr(view, "get_object"):
        view.get_object()


def _decorate_method(method, decorators):
    decorated = method_decorator(decorators)(method)
    if not iscoroutinefunction(method):
        return decorated

    # Before Python 3.12, adrf awaits only a real `async def`.
    @wraps(decorated)
    async def wrapper(*args, **kwargs):
        return await decorated(*args, **kwargs)

    return wrapper


class Authentication(BaseAuthentication):
    def authenticate(self, request):
        Hook(Place.INITIAL, "authentication").note()
        return User(pk=1, username="alice"), None


class NotedRenderer:
    def render(self, *args, **kwargs):
        Hook(Place.RENDERER, "renderer").note()
        return super().render(*args, **kwargs)


def _renderer_class(project, base):
    return type("Renderer", (NotedRenderer, *project.renderer_mixins, base), {})


def _drf_members(project):
    return {
        "authentication_classes": [Authentication],
        "permission_classes": project.permissions,
        "parser_classes": [project.parser],
        "renderer_classes": [_renderer_class(project, project.renderer)],
    }


def _api_view(project, placement):
    function = _protected_at("below_api_view", _handler(project), project, placement)
    function = _decorate(function, project.above)
    # DRF's own decorators, such as `@renderer_classes`, do no more than this.
    for name, value in _drf_members(project).items():
        setattr(function, name, value)
    view = api_view(["POST"])(function)
    for name, value in project.members.items():
        setattr(view.cls, name, value)
    return _protected_at("above_api_view", view, project, placement)


def _ninja_view(project, placement):
    handler = make_handler(project)

    def operation(request):
        return handler(request)

    async def async_operation(request):
        return await handler(request)

    function = async_operation if project.stack.is_async else operation
    function = _decorate(function, project.inside)
    function = _protected_at("function", function, project, placement)
    function = _decorate(function, project.above)
    api = new_api(renderer=_renderer_class(project, NinjaRenderer)())
    for exception, answer in project.ninja_exception_handlers.items():
        api.add_exception_handler(exception, answer)
    api.post("", response={...: Any})(function)
    return view_of(api)
