"""Decorators: inside the protection, above it on a handler, and outside the view."""

from django.views.decorators.cache import never_cache
from django.views.decorators.clickjacking import xframe_options_exempt
from django.views.decorators.gzip import gzip_page

from ..intended import is_part_of_handler
from ..trace import Place
from .actions import CHANGES, WRITES, make_action
from .registry import add_layer

DJANGOS = {
    "gzip_page": gzip_page,
    "never_cache": never_cache,
    "xframe_options_exempt": xframe_options_exempt,
}
PLACES = {"inside": Place.HANDLER, "above": Place.ABOVE, "outside": Place.OUTSIDE}
ANYWHERE = ("sets_tenant", "adds_header", "adds_callback", "raises_after", *CHANGES, *WRITES)
AROUND_THE_VIEW = ("reports_status", "sets_cookie", "reads_data", "reads_response")
# A ninja operation returns its data, so a decorator on it has no response to work on.
NEED_NO_RESPONSE = ("sets_tenant", "writes_before", "writes_after", "raises_after")


def decorator_for(action, place, name):
    if action in DJANGOS:
        return DJANGOS[action]
    return make_action(action, place, name).decorate


def add_decorator(slot, action):
    name = f"{slot}_{action}"

    def fits(stack):
        if slot == "outside":
            return True
        if stack.is_ninja:
            return action in NEED_NO_RESPONSE
        return slot == "inside" or stack.is_handler_only

    def apply(project):
        place = Place.HANDLER if is_part_of_handler(project.stack, name) else PLACES[slot]
        getattr(project, slot).append(decorator_for(action, place, name))

    add_layer(name, slot, fits, apply)


for action in (*ANYWHERE, *DJANGOS):
    add_decorator("inside", action)

for action in (*ANYWHERE, *AROUND_THE_VIEW, *DJANGOS):
    add_decorator("above", action)
    add_decorator("outside", action)
