"""The methods that a view's class overrides."""

from django.utils.decorators import method_decorator
from rest_framework.permissions import BasePermission

from ..trace import Hook, Place, current
from .actions import CHANGES, WRITES, make_action
from .decorators import DJANGOS, decorator_for
from .registry import add_layer, layer, on_classes, on_drf, on_drf_classes

COMMON = ("adds_header", "reports_status", "sets_cookie", "adds_callback", *CHANGES)


def add_dispatch(action):
    name = f"dispatch_{action}"

    def apply(project):
        decorate = method_decorator(decorator_for(action, Place.DISPATCH, name))

        class Mixin:
            @decorate
            def dispatch(self, request, *args, **kwargs):
                return super().dispatch(request, *args, **kwargs)

        class AsyncMixin:
            @decorate
            async def dispatch(self, request, *args, **kwargs):
                return await super().dispatch(request, *args, **kwargs)

        project.mixins.append(AsyncMixin if project.stack.is_async else Mixin)

    add_layer(name, "dispatch", on_classes, apply)


def add_finalize_response(action):
    name = f"finalize_{action}"

    def fits(stack):
        # adrf calls `finalize_response` in the event loop, where Django allows no query.
        return stack.is_drf_class and not (stack.is_async and action in WRITES)

    def apply(project):
        class Mixin:
            def finalize_response(self, request, response, *args, **kwargs):
                response = super().finalize_response(request, response, *args, **kwargs)
                make_action(action, Place.FINALIZE, name).after(response)
                return response

        project.mixins.append(Mixin)

    add_layer(name, "finalize", fits, apply)


def add_as_view(action):
    name = f"as_view_{action}"

    def apply(project):
        class Mixin:
            @classmethod
            def as_view(cls, *args, **kwargs):
                decorate = decorator_for(action, Place.AS_VIEW, name)
                return decorate(super().as_view(*args, **kwargs))

        project.mixins.append(Mixin)

    add_layer(name, "hooks", on_classes, apply)


for action in (*COMMON, *WRITES, *DJANGOS, "sets_tenant"):
    add_dispatch(action)

for action in (*COMMON, "writes_after", "writes_on_success"):
    add_finalize_response(action)

for action in ("sets_tenant", "adds_header", "masks", "wraps"):
    add_as_view(action)


@layer(on_drf_classes)
def initial_sets_tenant(project):
    class Mixin:
        def initial(self, request, *args, **kwargs):
            super().initial(request, *args, **kwargs)
            Hook(Place.INITIAL, "initial").note("set the tenant")
            current.tenant = "acme"

        def finalize_response(self, request, response, *args, **kwargs):
            Hook(Place.FINALIZE, "finalize_response").note("cleared the tenant")
            current.tenant = None
            return super().finalize_response(request, response, *args, **kwargs)

    project.mixins.append(Mixin)


@layer(on_drf_classes)
def initial_writes(project):
    class Mixin:
        def initial(self, request, *args, **kwargs):
            super().initial(request, *args, **kwargs)
            Hook(Place.INITIAL, "initial_writes").write()

    project.mixins.append(Mixin)


@layer(on_drf_classes)
def initial_adds_header(project):
    class Mixin:
        def initial(self, request, *args, **kwargs):
            super().initial(request, *args, **kwargs)
            self.headers["X-Api-Version"] = "2"

    project.mixins.append(Mixin)


@layer(on_drf_classes)
def finalize_makes_new_response(project):
    class Mixin:
        def finalize_response(self, request, response, *args, **kwargs):
            if hasattr(response, "data"):
                Hook(Place.FINALIZE, "finalize_response").note("made a new response")
                envelope = {"status": response.status_code, "result": response.data}
                response = project.response_class(envelope, status=response.status_code)
            return super().finalize_response(request, response, *args, **kwargs)

    project.mixins.append(Mixin)


@layer(on_drf)
def permission_writes(project):
    class Permission(BasePermission):
        def has_permission(self, request, view):
            Hook(Place.INITIAL, "permission_writes").write()
            return True

    project.permissions.append(Permission)
