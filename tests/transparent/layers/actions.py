"""What a decorator, a view's hook or middleware may do before and after the code that it wraps."""

import json
from functools import wraps

from asgiref.sync import iscoroutinefunction, sync_to_async

from ..handlers import Crash
from ..project import CARD
from ..trace import CALLED_BACK, CHANGED_DATA, READ, Hook, current

MASK = "*" * len(CARD)


def data_of(response):
    if hasattr(response, "data"):
        return response.data
    context = getattr(response, "context_data", None) or {}
    return context.get("data")


def set_data(response, data):
    if hasattr(response, "data"):
        response.data = data
    else:
        response.context_data["data"] = data


def as_text(data):
    """`repr` would run a queryset, which a hook on the event loop may not."""
    return json.dumps(data, default=id)


def masked(data):
    if isinstance(data, dict):
        return {name: masked(value) for name, value in data.items()}
    if isinstance(data, list):
        return [masked(value) for value in data]
    return MASK if data == CARD else data


def mask_in_place(data):
    if not isinstance(data, dict):
        return
    for name, value in data.items():
        if name == "card":
            data[name] = MASK
        mask_in_place(value)


class Action:
    def __init__(self, hook):
        self.hook = hook

    def before(self):
        pass

    def after(self, response):
        pass

    def clean_up(self):
        pass

    def decorate(self, view):
        def wrapper(request, *args, **kwargs):
            self.before()
            try:
                response = view(request, *args, **kwargs)
                self.after(response)
                return response
            finally:
                self.clean_up()

        async def async_wrapper(request, *args, **kwargs):
            await sync_to_async(self.before)()
            try:
                response = await view(request, *args, **kwargs)
                await sync_to_async(self.after)(response)
                return response
            finally:
                self.clean_up()

        return wraps(view)(async_wrapper if iscoroutinefunction(view) else wrapper)


class SetsTenant(Action):
    def before(self):
        self.hook.note("set the tenant")
        current.tenant = "acme"

    def clean_up(self):
        self.hook.note("cleared the tenant")
        current.tenant = None


class AddsHeader(Action):
    def after(self, response):
        self.hook.note("added a header")
        response[f"X-{self.hook.name}"] = "yes"


class ReportsStatus(Action):
    def after(self, response):
        self.hook.note(f"saw {response.status_code}")
        response[f"X-{self.hook.name}"] = response.status_code


class SetsCookie(Action):
    def after(self, response):
        response.set_cookie(self.hook.name, "yes")


class ReadsData(Action):
    def after(self, response):
        self.hook.note(f"{READ} {data_of(response)!r}")


class ReadsResponse(Action):
    def after(self, response):
        self.hook.note(f"{READ} the class {type(response).__name__}")
        self.hook.note(f"{READ} is_rendered={getattr(response, 'is_rendered', None)}")
        self.hook.note(f"{READ} exception={getattr(response, 'exception', None)}")
        self.hook.note(f"{READ} audit_tag={getattr(response, 'audit_tag', None)}")


class ChangesData(Action):
    def after(self, response):
        data = data_of(response)
        if data is None:
            return
        original = as_text(data)
        set_data(response, self.change(data))
        if as_text(data_of(response)) != original:
            self.hook.note(CHANGED_DATA)


class Masks(ChangesData):
    def change(self, data):
        return masked(data)


class MasksInPlace(ChangesData):
    def change(self, data):
        mask_in_place(data)
        return data


class Wraps(ChangesData):
    def change(self, data):
        return {self.hook.name: data}


class MasksAndRendersAgain(MasksInPlace):
    def after(self, response):
        super().after(response)
        if data_of(response) is not None:
            response._is_rendered = False
            response.render()


class ChangesBytes(Action):
    def after(self, response):
        self.hook.note()
        response.content = response.content.replace(CARD.encode(), MASK.encode())


class AddsCallback(Action):
    def after(self, response):
        if hasattr(response, "add_post_render_callback"):
            response.add_post_render_callback(self.sign)
        else:
            self.sign(response)

    def sign(self, response):
        self.hook.note(CALLED_BACK)
        response[f"X-{self.hook.name}"] = "shown" if CARD.encode() in response.content else "hidden"


class WritesBefore(Action):
    def before(self):
        self.hook.write()


class WritesAfter(Action):
    def after(self, response):
        self.hook.write()


class WritesOnSuccess(Action):
    def after(self, response):
        if response.status_code < 400:
            self.hook.write()


class RaisesAfter(Action):
    def after(self, response):
        self.hook.note("raised")
        raise Crash


ACTIONS = {
    "sets_tenant": SetsTenant,
    "adds_header": AddsHeader,
    "reports_status": ReportsStatus,
    "sets_cookie": SetsCookie,
    "reads_data": ReadsData,
    "reads_response": ReadsResponse,
    "masks": Masks,
    "masks_in_place": MasksInPlace,
    "wraps": Wraps,
    "masks_and_renders_again": MasksAndRendersAgain,
    "changes_bytes": ChangesBytes,
    "adds_callback": AddsCallback,
    "writes_before": WritesBefore,
    "writes_after": WritesAfter,
    "writes_on_success": WritesOnSuccess,
    "raises_after": RaisesAfter,
}
CHANGES = ("masks", "masks_in_place", "wraps")
WRITES = ("writes_before", "writes_after", "writes_on_success")


def make_action(action, place, name):
    return ACTIONS[action](Hook(place, name))
