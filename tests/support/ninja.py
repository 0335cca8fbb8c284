"""Ninja APIs made inside a test, on any version that the extra allows."""

from itertools import count

from ninja import NinjaAPI, responses

_numbers = count()


def new_api(**options):
    return NinjaAPI(urls_namespace=f"api-{next(_numbers)}", **options)


def view_of(api):
    """The view of the API's only path."""
    return next(
        each.callback for each in api.urls[0] if each.callback.__module__ == "ninja.operation"
    )


def with_status(status, body):
    return responses.Status(status, body) if hasattr(responses, "Status") else (status, body)
