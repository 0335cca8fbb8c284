"""Exception handlers, and the request's transaction that they may roll back."""

from django.http import JsonResponse
from ninja.errors import HttpError
from rest_framework.response import Response
from rest_framework.views import exception_handler, set_rollback

from ..handlers import Crash
from ..trace import Hook, Place
from .registry import add_layer, layer, on_drf, on_drf_classes, on_ninja


def note(name, exception):
    Hook(Place.EXCEPTION_HANDLER, name).note(f"saw {type(exception).__name__}")


def answer(exception):
    status = getattr(exception, "status_code", 500)
    return Response({"error": type(exception).__name__}, status=status)


@layer(on_drf)
def errors_in_envelope(project):
    def handle(exception, context):
        note("errors_in_envelope", exception)
        response = exception_handler(exception, context)
        if response is not None:
            response.data = {"errors": response.data}
        return response

    project.exception_handler = handle


@layer(on_drf)
def errors_answered_with_rollback(project):
    def handle(exception, context):
        note("errors_answered_with_rollback", exception)
        set_rollback()
        return answer(exception)

    project.exception_handler = handle


@layer(on_drf)
def errors_answered_without_rollback(project):
    def handle(exception, context):
        note("errors_answered_without_rollback", exception)
        return answer(exception)

    project.exception_handler = handle


@layer(on_drf_classes)
def handle_exception_tracks(project):
    class Mixin:
        def handle_exception(self, exception):
            note("handle_exception_tracks", exception)
            return super().handle_exception(exception)

    project.mixins.append(Mixin)


@layer(on_ninja)
def errors_answered_by_ninja(project):
    def handle(request, exception):
        note("errors_answered_by_ninja", exception)
        status = getattr(exception, "status_code", 500)
        return JsonResponse({"error": type(exception).__name__}, status=status)

    project.ninja_exception_handlers = {HttpError: handle, Crash: handle}


def has_baseline_under_atomic_requests(stack):
    """Django refuses an unprotected async view there, so nothing could be compared."""
    return not stack.is_async


# It is a setting, so the project itself does not change.
add_layer("atomic_requests", "settings", has_baseline_under_atomic_requests, lambda project: None)
