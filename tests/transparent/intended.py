"""Every way in which a protected view may differ from the unprotected one.

Each function states one difference. The laws allow nothing that is not here.
"""

import json
from enum import Enum, auto
from functools import wraps
from itertools import takewhile

from django.http import Http404
from rest_framework.exceptions import ValidationError

from .stacks import CLIENT_ERRORS, FAILURES, SUCCESSES
from .trace import CALLED_BACK, CHANGED_DATA, READ, WROTE, Place

OUR_HEADERS = ("x-request-id", "command-id", "idempotent-replay")


# What we add to an answer, and what we leave out of it


def without_our_headers(headers):
    return {name: value for name, value in headers.items() if name not in OUR_HEADERS}


def without_command_id(stack, answer):
    """The body as JSON without `meta.command_id`, or None if that may not or does not appear."""
    if not stack.is_receipt or not 200 <= answer.status < 300:
        return None
    try:
        body = json.loads(answer.body)
        command_id = body["meta"].pop("command_id")
    except (ValueError, LookupError, TypeError):
        return None
    if command_id != answer.headers.get("command-id"):
        return None
    if not body["meta"]:
        del body["meta"]
    return body


def replayed_cookies(first):
    return {name: cookie for name, cookie in first.cookies.items() if name != "handler"}


def replays_djangos_page(stack, replay):
    """The first error passed the view's hooks and Django's decorators by, but its page does not.

    So those may add headers and cookies to the replay.
    """
    is_raised = handlers_ending(stack).startswith("raised")
    return is_raised and not stack.is_drf and "idempotent-replay" in replay.headers


# Where the view ends


def own_hooks(stack):
    """The places whose code takes a duplicate for a request that was turned away."""
    if stack.is_handler_only:
        return {Place.FINALIZE}
    return {Place.INITIAL, Place.DISPATCH, Place.FINALIZE}


def around_the_view(stack):
    """The places whose code takes a replay for the first answer, apart from middleware."""
    places = {Place.OUTSIDE, Place.AS_VIEW, Place.ABOVE}
    if stack.is_handler_only:
        places |= {Place.INITIAL, Place.DISPATCH}
    return places


def is_part_of_handler(stack, layer):
    """Ninja turns a request away by an exception, so a decorator does not go on after the call."""
    return stack.is_ninja and layer in ("above_writes_after", "above_raises_after")


def is_inside_the_view(stack, event):
    return event.place == Place.HANDLER or event.place in own_hooks(stack)


def with_edge_at_the_handler(project):
    """DRF finalises a decorated handler's response before the decorators above that method see it.

    In a reservation, it answers a raised client error there too.
    """
    stack = project.stack
    answered = () if stack.is_receipt else (ValidationError, Http404)

    def finalize(request, response):
        view = request.parser_context["view"]
        finalize_response = view.finalize_response
        final = finalize_response(request, response)

        def finalize_another(request, response, **kwargs):
            return final if response is final else finalize_response(request, response)

        view.finalize_response = finalize_another
        return final

    def decorator(handler):
        def edge(request, **kwargs):
            try:
                response = handler(request, **kwargs)
            except answered as error:
                response = request.parser_context["view"].handle_exception(error)
            return finalize(request, response)

        async def async_edge(request, **kwargs):
            try:
                response = await handler(request, **kwargs)
            except answered as error:
                response = request.parser_context["view"].handle_exception(error)
            return finalize(request, response)

        return wraps(handler)(async_edge if stack.is_async else edge)

    if stack.is_drf and project.above:
        project.above.append(decorator)
    return project


# What the mode means


class Repeat(Enum):
    RUNS_AGAIN = auto()
    IS_REPLAYED = auto()
    IS_INDETERMINATE = auto()


def handlers_ending(stack):
    """A decorator inside the protection is part of the handler."""
    is_raised = stack.ending.startswith("raised")
    raises_after = "inside_raises_after" in stack.layers or (
        "above_raises_after" in stack.layers and is_part_of_handler(stack, "above_raises_after")
    )
    if raises_after and not is_raised:
        return "crash"
    return stack.ending


def receipt_rolls_back(stack):
    ending = handlers_ending(stack)
    if ending == "returned_400":
        return stack.mode != "receipt_with_client_errors"
    return ending not in SUCCESSES


def repeat_of(stack, plain):
    if not plain.reached_handler:
        return Repeat.RUNS_AGAIN
    if stack.is_receipt:
        has_committed = "handler" in rows_of_receipt(stack, plain)
        return Repeat.IS_REPLAYED if has_committed else Repeat.RUNS_AGAIN
    if handlers_ending(stack) not in FAILURES:
        return Repeat.IS_REPLAYED
    return Repeat.RUNS_AGAIN if stack.mode == "resumable" else Repeat.IS_INDETERMINATE


def rows_of_receipt(stack, plain):
    """A receipt that does not commit takes the handler's writes with it."""
    if not receipt_rolls_back(stack):
        return plain.rows
    handlers = {event.name for event in plain.events_at(Place.HANDLER)}
    if stack.is_async and plain.reached_handler and not stack.is_handler_only:
        # No transaction can end on the event loop, so an async receipt lasts through `dispatch`.
        handlers.add("dispatch_writes_after")
    return [row for row in plain.rows if row not in handlers]


def committed_before_the_handler(stack, answer):
    """Only a receipt leaves the writes of decorators and checks in the request's transaction."""
    if stack.is_receipt:
        return set()
    before = takewhile(lambda event: event.place != Place.HANDLER, answer.events)
    return {event.name for event in before if event.what == WROTE}


def rows_of_reservation(stack, plain, rows_at_edge):
    """The handler's transaction ends at the view's edge, and a resumable handler has none."""
    if not plain.reached_handler:
        return plain.rows
    rows = {*plain.rows, *committed_before_the_handler(stack, plain)}
    for event in plain.events:
        if event.what != WROTE or not is_inside_the_view(stack, event):
            continue
        if event.name in rows_at_edge:
            rows.add(event.name)
        if event.place == Place.HANDLER and stack.mode == "resumable":
            rows.add(event.name)
    return sorted(rows)


# Rendering at the view's edge


def was_changed_outside(stack, answer):
    places = around_the_view(stack) | {Place.TEMPLATE_HOOK}
    return any(event.what == CHANGED_DATA for event in answer.events_at(*places))


def runs_at_the_edge(stack, event):
    """The renderer does, and so may the callbacks that the view registered."""
    if event.place == Place.RENDERER:
        return True
    return event.what == CALLED_BACK and is_inside_the_view(stack, event)


def allowed_renderings(stack, plain, unprotected_count):
    """Once, even if nothing asks for it later, and once more if outside code changes the data."""
    fewest = min(unprotected_count, 1)
    most = max(unprotected_count, 1)
    if was_changed_outside(stack, plain):
        most += 1
    return range(fewest, most + 1)


def is_page(stack):
    """Its data cannot be had again, so its template hooks run at the view's edge."""
    slots = ["inside", "finalize"] if stack.is_handler_only else ["inside", "finalize", "dispatch"]
    causes = {"template_response", "template_renderer", "data_queryset"}
    causes.update(f"{slot}_adds_callback" for slot in slots)
    causes.update(f"{slot}_gzip_page" for slot in slots)
    return not causes.isdisjoint(stack.layers)


def as_on_replay(stack, events):
    """A page replays as bytes, so no template hook sees it, and there is no data to work on.

    Nor has a callback any rendering to wait for, so it runs once, wherever it is added.
    """
    if not is_page(stack):
        return events

    def needs_data(event):
        is_about_data = event.what == CHANGED_DATA or event.what.startswith(READ)
        return event.place == Place.TEMPLATE_HOOK or is_about_data

    callbacks = [event for event in events if event.what == CALLED_BACK]
    others = [event for event in events if event not in callbacks and not needs_data(event)]
    return others + list(dict.fromkeys(callbacks))


def has_draft(stack):
    """A page's template hooks run on a draft too, unless nothing around the view can change it."""
    slots = ("outside_", "above_", "as_view_")
    simple = ("never_cache", "xframe_options_exempt")
    if stack.is_handler_only:
        return True  # `@api_view`, or the decorator over the method, is not one of Django's.
    return any(name.startswith(slots) and not name.endswith(simple) for name in stack.layers)


# Code that runs once more


def may_run_once_more(stack, event):
    if event.place == Place.GET_OBJECT:
        return True
    is_client_error = handlers_ending(stack) in CLIENT_ERRORS
    return event.place == Place.ERROR_PAGE and is_client_error and not stack.is_receipt
