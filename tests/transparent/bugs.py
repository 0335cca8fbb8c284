"""Bugs to plant around the public decorator. The comparison must catch each of them."""

from functools import wraps
from unittest import mock
from uuid import uuid4

from rest_framework.views import APIView

from django_idempotency import idempotent


def _around_the_view(cls, serve):
    as_view = cls.as_view

    def changed_as_view(*args, **kwargs):
        view = as_view(*args, **kwargs)
        return wraps(view)(lambda request, **kwargs: serve(view, request, **kwargs))

    cls.as_view = changed_as_view
    return cls


def renders_early(cls):
    """Decorators and middleware then change the data too late."""

    def serve(view, request, **kwargs):
        response = view(request, **kwargs)
        if hasattr(response, "render"):
            response.render()
        return response

    return _around_the_view(cls, serve)


def forgets_keys(cls):
    def serve(view, request, **kwargs):
        if "HTTP_IDEMPOTENCY_KEY" in request.META:
            request.META["HTTP_IDEMPOTENCY_KEY"] = str(uuid4())
        return view(request, **kwargs)

    return _around_the_view(cls, serve)


def skips_finalize_response_on_a_repeat(cls):
    finalize_response = cls.finalize_response
    keys = set()

    def skipping(self, request, response, *args, **kwargs):
        key = request.headers.get("Idempotency-Key")
        if key and key in keys:
            return APIView.finalize_response(self, request, response, *args, **kwargs)
        keys.add(key)
        return finalize_response(self, request, response, *args, **kwargs)

    cls.finalize_response = skipping
    return cls


def makes_a_subclass(cls):
    """The project's class hooks then run again, without their keywords."""
    return type(cls)(cls.__name__, (cls,), {"__module__": cls.__module__})


def plant(bug):
    """A context manager. The bug goes into each class that `@idempotent` decorates."""

    def buggy_idempotent(policy):
        return lambda cls: bug(idempotent(policy)(cls))

    return mock.patch("tests.transparent.adapters.idempotent", buggy_idempotent)
