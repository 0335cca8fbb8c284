"""Kinds of view class, and code that depends on which class a view has."""

from rest_framework.generics import GenericAPIView
from rest_framework.permissions import BasePermission
from rest_framework.viewsets import ViewSetMixin

from tests.app.models import Entry

from ..trace import Hook, Place
from .registry import layer, on_classes, on_drf_classes


def on_sync_drf_classes(stack):
    return stack.adapter == "drf"


@layer(on_sync_drf_classes)
def viewset(project):
    # Its `as_view` never calls `super()`, so other mixins must come before it.
    project.last_mixins.append(ViewSetMixin)
    project.actions = {"post": "create"}


@layer(on_sync_drf_classes)
def generic_detail(project):
    class Detail(GenericAPIView):
        queryset = Entry.objects.all()

        def get_object(self):
            Hook(Place.GET_OBJECT, "get_object").note()
            return Entry(pk=self.kwargs["pk"])

    project.base = Detail


@layer(on_classes)
def class_keyword(project):
    class Mixin:
        def __init_subclass__(cls, plan="free", **kwargs):
            super().__init_subclass__(**kwargs)
            Hook(Place.CLASS_HOOK, "__init_subclass__").note(f"saw {plan}")
            cls.plan = plan

        def setup(self, request, *args, **kwargs):
            Hook(Place.DISPATCH, "class_keyword").note(f"saw {self.plan}")
            super().setup(request, *args, **kwargs)

    project.mixins.append(Mixin)
    project.class_keywords["plan"] = "paid"


@layer(on_drf_classes)
def class_keyword_denies(project):
    class Staff(BasePermission):
        def has_permission(self, request, view):
            return not view.staff_only

    class Mixin:
        def __init_subclass__(cls, staff_only=False, **kwargs):
            super().__init_subclass__(**kwargs)
            cls.staff_only = staff_only

    project.mixins.append(Mixin)
    project.permissions.append(Staff)
    project.class_keywords["staff_only"] = True


@layer(on_classes)
def metaclass(project):
    class Registering(type):
        def __init__(cls, name, bases, members, **kwargs):
            super().__init__(name, bases, members)
            Hook(Place.CLASS_HOOK, "metaclass").note(f"registered {name}")

    project.class_keywords["metaclass"] = Registering


@layer(on_classes)
def registry_by_type(project):
    prices = {}

    def register(cls):
        prices[cls] = 5
        return cls

    class Mixin:
        def dispatch(self, request, *args, **kwargs):
            Hook(Place.DISPATCH, "registry_by_type").note(f"saw {prices.get(type(self))}")
            return super().dispatch(request, *args, **kwargs)

    project.mixins.append(Mixin)
    project.class_decorators.append(register)
