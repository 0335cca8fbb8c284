"""A view's own hooks, and the code around it, do for a protected view what they always did."""

import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import wraps
from types import SimpleNamespace
from uuid import uuid4

import pytest
from django.http import HttpResponse, JsonResponse
from django.template import engines
from django.template.response import TemplateResponse
from django.utils.decorators import decorator_from_middleware, method_decorator
from django.utils.deprecation import MiddlewareMixin
from django.views import View
from django.views.decorators.clickjacking import xframe_options_exempt
from django.views.decorators.gzip import gzip_page
from rest_framework import serializers
from rest_framework.exceptions import ValidationError
from rest_framework.renderers import BaseRenderer, JSONRenderer
from rest_framework.response import Response
from rest_framework.views import APIView

from django_idempotency import idempotent, presets, reconciliation
from django_idempotency.models import Record, Reservation
from tests.app.models import Entry
from tests.support.api import Caller, create, replayed
from tests.support.encryption import stored

pytestmark = pytest.mark.any_database

CARD = "4242424242424242"
NEW_KEY = "4OHi4-Tl5ufo6err7O3u7_Dx8vP09fb3-Pn6-_z9_v8="
tenants = []


@pytest.fixture(autouse=True)
def no_tenant():
    tenants.clear()


@pytest.fixture
def use(settings):
    def add(*middleware):
        paths = [
            each if isinstance(each, str) else f"{__name__}.{each.__name__}" for each in middleware
        ]
        settings.MIDDLEWARE = [*settings.MIDDLEWARE, *paths]

    return add


def view_of(handler, base=APIView, **members):
    post = {"post": lambda self, request: handler(request)}
    return type("V", (base,), {"permission_classes": [], **post, **members})


# Cleanup


class Entering(APIView):
    def initial(self, request):
        super().initial(request)
        tenants.append("acme")


class LeavingInFinalize(Entering):
    def finalize_response(self, request, response):
        tenants.remove("acme")
        return super().finalize_response(request, response)


class LeavingInDispatch(Entering):
    def dispatch(self, request):
        response = super().dispatch(request)
        tenants.remove("acme")
        return response


class Leaving(MiddlewareMixin):
    def process_response(self, request, response):
        tenants.remove("acme")
        return response


@method_decorator(decorator_from_middleware(Leaving), "dispatch")
class LeavingAfterRendering(Entering):
    pass


class DjangosOwn(View):
    def dispatch(self, request):
        tenants.append("acme")
        response = super().dispatch(request)
        tenants.remove("acme")
        return response


@pytest.mark.parametrize("preset", [presets.RESERVATION, presets.STRIPE], ids=["drf", "dialect"])
@pytest.mark.parametrize(
    "base", [LeavingInFinalize, LeavingInDispatch, LeavingAfterRendering, DjangosOwn]
)
def test_a_tenant_is_cleared_after_a_replay_and_a_refusal(mode, preset, base, mount):
    respond = (lambda request: JsonResponse({})) if base is DjangosOwn else create
    mount(idempotent(preset, mode=mode, required=True)(view_of(respond, base)))
    for body, key in ((None, {}), (None, {}), ({"other": 1}, {}), (None, {"key": None})):
        assert Caller().post(body, **key).status_code < 500
        assert tenants == []


@pytest.mark.parametrize("base", [APIView, View])
def test_nothing_that_waits_for_a_success_runs_for_a_duplicate(mode, policy, base, mount):
    statuses, errors = [], []

    def dispatch(self, request):
        response = base.dispatch(self, request)
        statuses.append(response.status_code)
        return response

    members = {"dispatch": dispatch, "handle_exception": lambda self, error: errors.append(error)}
    mount(idempotent(policy)(view_of(lambda request: HttpResponse(status=201), base, **members)))
    Caller().post()
    assert Caller().post().status_code == 201
    assert statuses == [201, 409]
    assert errors == []


def test_cleanup_runs_when_a_client_error_comes_after_a_step(mount):
    def act(request):
        request.idempotency.step("order", lambda: Entry.objects.create().pk, mode="receipt")
        raise ValidationError("no")

    mount(idempotent(presets.RESUMABLE)(view_of(act, LeavingInFinalize)))
    assert Caller().post().status_code == 500
    assert tenants == []


# Masking


def mask(response):
    data = response.context_data if isinstance(response, TemplateResponse) else response.data
    data["card"] = "*" + data["card"][-4:]
    return response


def masking_decorator(view):
    @wraps(view)
    def masked(request):
        response = view(request)
        return mask(response) if hasattr(response, "context_data") else response

    return masked


class MaskingClass(MiddlewareMixin):
    def process_template_response(self, request, response):
        return mask(response)


def masking_factory(get_response):
    def middleware(request):
        return get_response(request)

    middleware.process_template_response = MaskingClass(get_response).process_template_response
    return middleware


def masking_by_rendering_again(get_response):
    def middleware(request):
        response = get_response(request)
        if hasattr(response, "context_data"):
            mask(response)._is_rendered = False
            response.render()
        return response

    return middleware


def page(request, **context):
    template = engines["django"].from_string("{{ card }}")
    return TemplateResponse(request, template, {"card": CARD, **context})


RESPONSES = {
    "data": (APIView, lambda request: Response({"card": CARD})),
    "data with a queryset": (
        APIView,
        lambda request: Response({"card": CARD, "rows": Entry.objects.values("pk")}),
    ),
    "page": (View, page),
}
MASKS = {
    "decorator": (masking_decorator, []),
    "class": (None, [MaskingClass]),
    "factory": (None, [masking_factory]),
    "rendering again": (None, [masking_by_rendering_again]),
    "decorator and class": (masking_decorator, [MaskingClass]),
    "class and rendering again": (None, [masking_by_rendering_again, MaskingClass]),
}


@pytest.mark.parametrize("masking", MASKS)
@pytest.mark.parametrize("kind", RESPONSES)
def test_a_field_is_masked_both_times(mode, policy, kind, masking, mount, use):
    base, respond = RESPONSES[kind]
    decorator, middleware = MASKS[masking]
    view = idempotent(policy)(view_of(respond, base)).as_view()
    mount(decorator(view) if decorator else view)
    use(*middleware)
    first, retry = Caller().post(), Caller().post()
    assert b"*4242" in first.content
    assert CARD.encode() not in first.content
    assert replayed(retry)
    assert retry.content == first.content


@pytest.mark.parametrize("middleware", [MaskingClass, masking_factory])
def test_a_page_is_never_stored_as_it_was_before_middleware(mode, policy, middleware, mount, use):
    def look_at_the_table(view):
        def looking(request):
            response = view(request)
            tables.append(stored())
            return response

        return wraps(view)(looking)

    tables = []
    mount(look_at_the_table(idempotent(policy)(page)))
    use(middleware)
    Caller().post()
    assert "*4242" in tables[0]
    assert CARD not in tables[0]


class BySerializer(MiddlewareMixin):
    def process_template_response(self, request, response):
        return mask(response) if hasattr(response.data, "serializer") else response


def test_middleware_that_cannot_recognise_a_replays_data(serve, alice, use):
    class Marked(dict):
        serializer = None

    serve(lambda request: Response(Marked(card=CARD)))
    use(BySerializer)
    assert alice.post().json() == {"card": "*4242"}
    assert alice.post().json() == {"card": "*4242"}


class ForStaff(MiddlewareMixin):
    def process_template_response(self, request, response):
        return response if "X-Staff" in request.headers else mask(response)


def test_a_replay_is_masked_for_who_the_caller_is_now(serve, alice, use):
    serve(lambda request: Response({"card": CARD}))
    use(ForStaff)
    assert alice.post(headers={"X-Staff": "1"}).json() == {"card": CARD}
    assert alice.post().json() == {"card": "*4242"}


def test_masking_after_an_erasure_stores_nothing_again(mount):
    def erasing(view):
        def erased(request):
            response = mask(view(request))
            reconciliation.erase_response(Record.objects.get(), note="Asked for it.")
            return response

        return wraps(view)(erased)

    mount(erasing(idempotent(view_of(RESPONSES["data"][1])).as_view()))
    assert Caller().post().json() == {"card": "*4242"}
    assert Record.objects.get().response_body is None


# The data and the response that code outside the view gets

seen = []


class Recording(MiddlewareMixin):
    def process_template_response(self, request, response):
        seen.append((type(response), response.is_rendered, repr(getattr(response, "data", None))))
        return response


@pytest.fixture
def recording(use):
    seen.clear()
    use(Recording)


class Paid(Response):
    pass


@pytest.mark.parametrize(
    "data",
    [
        {"amount": 10, "rate": 0.1, "meta": {"page": 1}},
        {"amount": Decimal("10.10"), "id": uuid4(), "raw": b"ab"},
        [datetime(2030, 1, 2, tzinfo=UTC), date(2030, 1, 2), time(3, 4), timedelta(1, 2, 3)],
        {1: ("a", "b"), "$type": "decimal"},
        None,
    ],
)
def test_a_replay_has_the_data_and_class_of_the_first(mode, data, recording, serve, alice):
    serve(lambda request: Paid(data))
    first, retry = alice.post(), alice.post()
    assert seen == [(Paid, False, repr(data))] * 2
    assert retry.content == first.content


def test_a_stored_error_keeps_its_codes(recording, serve, alice):
    def decline(request):
        raise ValidationError({"amount": "No."}, code="too_large")

    serve(decline)
    alice.post()
    assert alice.post().data["amount"].code == "too_large"


class Counting(JSONRenderer):
    runs = 0

    def render(self, data, *args):
        Counting.runs += 1
        return super().render({"run": Counting.runs, "result": data.pop("result")}, *args)


def test_a_renderer_runs_once_and_takes_nothing_from_middleware(
    policy, mode, recording, mount, alice
):
    Counting.runs = 0
    view = view_of(lambda request: Response({"result": 7}), renderer_classes=[Counting])
    mount(idempotent(policy)(view))
    first, retry = alice.post(), alice.post()
    assert retry.content == first.content
    assert Counting.runs == 1
    assert seen == [(Response, False, "{'result': 7}")] * 2


def test_data_beside_the_bytes_is_encrypted_erased_and_limited(mount, alice, settings):
    class Brief(BaseRenderer):
        media_type = "text/plain"

        def render(self, data, *args):
            return "done" * 10

    mount(idempotent(view_of(lambda request: Response({"card": CARD}), renderer_classes=[Brief])))
    alice.post(key="erased")
    assert CARD in stored()
    reconciliation.erase_response(Record.objects.get(), note="Asked for it.")
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [NEW_KEY]
    alice.post(key="encrypted")
    assert CARD not in stored()
    assert alice.post(key="encrypted").data == {"card": CARD}
    settings.IDEMPOTENCY_MAX_RESPONSE_BYTES = 50
    alice.post(key="large")
    assert alice.post(key="large").status_code == 410


class Wrapping(MiddlewareMixin):
    def process_template_response(self, request, response):
        response.data = {"result": response.data}
        return response


def wrapping_by_rendering_again(get_response):
    def middleware(request):
        response = get_response(request)
        if hasattr(response, "data"):
            response.data = {"result": response.data}
            response._is_rendered = False
            response.render()
        return response

    return middleware


@pytest.mark.parametrize("middleware", [Wrapping, wrapping_by_rendering_again])
def test_the_command_id_stays_outside_an_envelope(middleware, serve, alice, use):
    serve(lambda request: Response({"id": 1}), mode="receipt")
    use(middleware)
    for response in (alice.post(), alice.post()):
        meta = {"command_id": response["Command-Id"]}
        assert response.json() == {"result": {"id": 1}, "meta": meta}


@pytest.mark.parametrize("middleware", [Wrapping, wrapping_by_rendering_again])
def test_what_an_operator_wrote_is_not_wrapped_again(middleware, make_stuck, alice, use):
    make_stuck()
    body = {"result": {"id": 1}}
    reconciliation.complete(Reservation.objects.get(), status=201, body=body, note="It was paid.")
    use(middleware)
    assert alice.post().json() == body


@pytest.mark.parametrize("kind", RESPONSES)
def test_a_response_keeps_its_class_and_attributes(mode, policy, kind, recording, mount, use):
    base, respond = RESPONSES[kind]
    mount(idempotent(policy)(view_of(xframe_options_exempt(respond), base)))
    use("django.middleware.clickjacking.XFrameOptionsMiddleware")
    first = Caller().post()
    assert type(first) is (TemplateResponse if kind == "page" else Response)
    assert len(seen) == 1
    assert "X-Frame-Options" not in first
    assert "X-Frame-Options" not in Caller().post()


def masking_json_responses(get_response):
    def middleware(request):
        response = get_response(request)
        if isinstance(response, JsonResponse):
            response.content = response.content.replace(CARD.encode(), b"*4242")
        return response

    return middleware


def test_middleware_that_goes_by_a_plain_responses_class(mount, use):
    mount(idempotent(lambda request: JsonResponse({"card": CARD})))
    use(masking_json_responses)
    assert Caller().post().json() == {"card": "*4242"}
    assert Caller().post().json() == {"card": "*4242"}


def test_a_compressed_response_replays_as_each_client_accepts(mount):
    view = view_of(lambda request: JsonResponse({"pad": "x" * 300}), View)
    mount(idempotent(presets.RECEIPT)(method_decorator(gzip_page, "dispatch")(view)))
    for _ in range(2):
        assert Caller().post(headers={"Accept-Encoding": "gzip"})["Content-Encoding"] == "gzip"
    assert json.loads(Caller().post().content).keys() == {"pad", "meta"}


# Changes that are easy to miss


class Card(serializers.Serializer):
    secret_fields = ["card"]
    card = serializers.CharField()

    def __init__(self, card):
        super().__init__({"card": card})


class ByItsSerializer(MiddlewareMixin):
    def process_template_response(self, request, response):
        data = {**response.data, "trace": str(uuid4())}
        for name in response.data.serializer.secret_fields:
            data[name] = "****"
        masked = Response(data)
        for name in ("accepted_renderer", "accepted_media_type", "renderer_context"):
            setattr(masked, name, getattr(response, name))
        return masked


def test_a_replays_data_has_a_serializer_of_its_class(serve, alice, use):
    serve(lambda request: Response(Card(CARD).data))
    use(ByItsSerializer)
    assert alice.post().json()["card"] == "****"
    assert alice.post().json()["card"] == "****"


class Hiding(JSONRenderer):
    def render(self, data, media_type, context):
        is_hidden = context.get("hide") or hasattr(context["response"], "hide")
        return super().render({} if is_hidden else data, media_type, context)


class OwnRender(Response):
    def render(self):
        return super().render()


def hide_by_context(response):
    response.renderer_context["hide"] = True


def hide_by_attribute(response):
    response.hide = True


def hide_deep_in_an_object(response):
    if hasattr(response, "context_data"):
        response.context_data["card"].details["number"] = "*4242"


def hide_in_data(response):
    response.data["card"] = "*4242"


def deep_page(request):
    template = engines["django"].from_string("{{ card.details.number }}")
    return TemplateResponse(request, template, {"card": SimpleNamespace(details={"number": CARD})})


@pytest.mark.parametrize(
    ("respond", "hide"),
    [
        (lambda request: Response({"card": CARD}), hide_by_context),
        (lambda request: Response({"card": CARD}), hide_by_attribute),
        (lambda request: OwnRender({"card": CARD}), hide_in_data),
        (deep_page, hide_deep_in_an_object),
    ],
)
def test_any_change_before_rendering_counts(mode, policy, respond, hide, mount):
    view = idempotent(policy)(view_of(respond, renderer_classes=[Hiding])).as_view()

    @mount
    @wraps(view)
    def hiding(request):
        response = view(request)
        hide(response)
        return response

    first, retry = Caller().post(), Caller().post()
    assert first.status_code == 200
    assert CARD not in first.text
    assert retry.content == first.content


def test_a_page_that_a_decorator_replaces_is_never_replayed(mount):
    view = idempotent(page)

    @mount
    @wraps(view)
    def replacing(request):
        response = view(request)
        return HttpResponse("*4242") if hasattr(response, "context_data") else response

    assert Caller().post().content == b"*4242"
    assert Caller().post().status_code == 410
