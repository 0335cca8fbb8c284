"""The time that protection adds to each kind of view. All look up a token and insert one row."""

import json
from functools import partial
from itertools import product

from django.http import HttpResponseRedirect, JsonResponse
from django.urls import clear_url_caches, path
from ninja import NinjaAPI, Schema
from rest_framework.authtoken.models import Token

from django_idempotency import idempotent, presets
from tests.app.models import Entry

from . import views
from .harness import InProcessClient, interleaved_medians, new_key, print_table

BATCH = 5
PROTECTIONS = {
    "plain": lambda view: view,
    "receipt": idempotent(presets.RECEIPT),
    "reservation": idempotent(presets.RESERVATION),
}
KINDS = {
    "DRF": "{}",
    "Django view": "django-{}",
    "HTML form": "form-{}",
    "ninja": "ninja/{}",
    "Async Django view": "async/{}",
}
# The protection, and whether a key is sent.
COLUMNS = {
    "`RECEIPT`": ("receipt", True),
    "`RESERVATION`": ("reservation", True),
    "No key sent": ("reservation", False),
}


def token_of(request):
    key = request.META["HTTP_AUTHORIZATION"].removeprefix("Token ")
    return Token.objects.select_related("user").filter(key=key)


def logged_in(view):
    def log_in(request):
        request.user = token_of(request).get().user
        return view(request)

    return log_in


def logged_in_async(view):
    async def log_in(request):
        request.user = (await token_of(request).aget()).user
        return await view(request)

    return log_in


def django_view(request):
    entry = Entry.objects.create(amount=json.loads(request.body)["amount"])
    return JsonResponse({"id": entry.pk, "amount": entry.amount}, status=201)


async def async_view(request):
    entry = await Entry.objects.acreate(amount=json.loads(request.body)["amount"])
    return JsonResponse({"id": entry.pk, "amount": entry.amount}, status=201)


def form_view(request):
    return HttpResponseRedirect(f"/{Entry.objects.create(amount=request.POST['amount']).pk}/")


class Amount(Schema):
    amount: int


class Created(Amount):
    id: int


def mount():
    api = NinjaAPI(auth=lambda request: token_of(request).get().user)
    views.VIEWS["form-plain"] = logged_in(form_view)
    views.VIEWS["form-receipt"] = logged_in(idempotent(presets.FORM)(form_view))
    for name, protect in PROTECTIONS.items():

        def operation(request, payload: Amount):
            return Entry.objects.create(amount=payload.amount)

        api.post(f"/{name}/", response={201: Created}, operation_id=name)(protect(operation))
        views.VIEWS[f"django-{name}"] = logged_in(protect(django_view))
        views.urlpatterns.append(path(f"async/{name}/", logged_in_async(protect(async_view))))
    views.urlpatterns.append(path("ninja/", api.urls))
    clear_url_caches()


def measure(rounds):
    mount()
    client, cases = InProcessClient(), {}

    def request(kind, protection, has_key):
        post = client.post_form if kind == "HTML form" else client.post
        return partial(post, KINDS[kind].format(protection), new_key() if has_key else None)

    for kind, (protection, has_key) in product(KINDS, [("plain", True), *COLUMNS.values()]):
        if (kind, protection) != ("HTML form", "reservation"):
            case = cases[kind, protection, has_key] = partial(request, kind, protection, has_key)
            before, send = Entry.objects.count(), case()
            send(), send()
            is_protected = has_key and protection != "plain"
            assert Entry.objects.count() - before == (1 if is_protected else 2), (kind, protection)

    ms = {case: 1000 * each for case, each in interleaved_medians(cases, rounds, BATCH).items()}
    rows = []
    for kind in KINDS:
        base, times = ms[kind, "plain", True], [ms.get((kind, *each)) for each in COLUMNS.values()]
        rows.append([kind, f"{base:.2f}", *(f"{t - base:+.2f}" if t else "" for t in times)])
    print_table(
        f"Each kind of view: milliseconds, {rounds * BATCH} requests each.",
        ["", "Unprotected", *COLUMNS],
        rows,
    )
