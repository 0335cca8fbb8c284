"""The handler that every stack shares. It writes a row, and ends as the stack says."""

import json
from functools import wraps

from asgiref.sync import sync_to_async
from django.core.exceptions import BadRequest
from django.http import Http404, HttpResponse, HttpResponseRedirect, JsonResponse
from django.template import engines
from django.template.response import TemplateResponse
from ninja.errors import HttpError
from rest_framework.exceptions import ValidationError
from rest_framework.utils.encoders import JSONEncoder

from tests.support.ninja import with_status

from .project import CARD, NOTE
from .trace import Hook, Place

HANDLER = Hook(Place.HANDLER, "handler")
STATUSES = {
    "created": 201,
    "returned_400": 400,
    "returned_500": 500,
    # These two are never generated. They show how a project treats a refusal.
    "returned_409": 409,
    "returned_503": 503,
}


class Crash(Exception):
    pass


class Template:
    """Prints all of its data, so that any change to it shows."""

    def render(self, context, request=None):
        Hook(Place.RENDERER, "template").note()
        return engines["django"].from_string("<p>{{ data }}</p>").render(context, request)


def make_handler(project):
    def handler(request, **kwargs):
        HANDLER.write()
        response = _end(project, request)
        if isinstance(response, HttpResponse):
            for finish in project.finishers:
                finish(response)
        return response

    @wraps(handler)
    async def async_handler(request, **kwargs):
        return await sync_to_async(handler)(request)

    return async_handler if project.stack.is_async else handler


def _end(project, request):
    match project.stack.ending:
        case "redirect":
            return HttpResponseRedirect("/done/")
        case "no_content":
            return _no_content(project)
        case "raised_400":
            raise _bad_request(project.stack)
        case "raised_404":
            raise Http404("No such order.")
        case "crash":
            raise Crash
        case ending:
            return _respond(project, request, STATUSES[ending])


def _no_content(project):
    if project.stack.is_drf:
        return project.response_class(status=204)
    return HttpResponse(status=204)


def _bad_request(stack):
    if stack.is_drf:
        return ValidationError({"card": [CARD], "note": [NOTE]})
    if stack.is_ninja:
        return HttpError(400, NOTE)
    return BadRequest(NOTE)


def _respond(project, request, status):
    stack = project.stack
    received = request.data if stack.is_drf else json.loads(request.body)
    data = project.make_data()
    data.update(card=CARD, note=NOTE, amount_paid=received["amount"])
    for fill in project.fillers:
        fill(data)
    if stack.is_drf:
        return project.response_class(data, status=status)
    if stack.is_ninja:
        return with_status(status, data)
    if project.uses_template:
        return TemplateResponse(request, Template(), {"data": data}, status=status)
    return JsonResponse(data, JSONEncoder, status=status)
