"""A project's code, for mypy to read. Strict mode fails on an `ignore` that hides no error."""

from dataclasses import dataclass
from datetime import timedelta
from typing import assert_type
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.test import AsyncClient
from django.urls import include, path
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.test import APIClient
from rest_framework.views import APIView

from django_idempotency import (
    IdempotencyContext,
    IdempotentMixin,
    Policy,
    current,
    exceptions,
    idempotent,
    once,
    presets,
    protect,
    scopes,
)
from django_idempotency.reconciliation import DidNotHappen, Happened
from django_idempotency.testing import with_keys


def is_new_client(request: Request) -> bool:
    return request.version != "v1"


def is_staff(request: HttpRequest) -> bool:
    return request.user.is_staff


def company(request: Request) -> str:
    return str(request.query_params["company"])


def host(request: HttpRequest) -> str:
    return request.get_host()


FOR_DRF = presets.RECEIPT.replace(
    required=is_new_client, scope=company, using=company, key_from=company, fingerprint=company
)
FOR_DJANGO = Policy(required=is_staff, scope=host, using=host, key_from=host, fingerprint=host)
FOR_BOTH = Policy(scope=scopes.combine(scopes.per_user, company, host))
assert_type(FOR_DRF, Policy)


@idempotent(FOR_DRF, wait=timedelta(seconds=5), required=lambda request: request.user.is_staff)
class Transfers(APIView):
    @idempotent(mode="receipt", methods={"POST"}, retention=None, client_errors=(KeyError,))
    def post(self, request: Request) -> Response:
        return Response()

    @idempotent
    def put(self, request: Request, pk: int) -> Response:
        return Response()


class Payouts(IdempotentMixin, APIView):
    idempotency_policy = presets.RESERVATION


@idempotent(presets.FORM)
def donate(request: HttpRequest) -> HttpResponse:
    return HttpResponse()


urlpatterns = [path("donate/", donate), path("v1/", include([path("", Transfers.as_view())]))]
urlpatterns = protect(urlpatterns, FOR_DRF)
assert_type(with_keys(APIClient()), APIClient)
assert_type(with_keys(AsyncClient()), AsyncClient)


def round_up(amount: int, currency: str) -> int:
    return amount


@once("charge", key=lambda order: order, mode="resumable")
def charge(order: int) -> str:
    assert_type(current(), IdempotencyContext)
    assert_type(current().key, str | None)
    assert_type(current().command_id, UUID)
    assert_type(current().step("count", lambda: order, mode="receipt"), int)
    assert_type(current().step("round", round_up, order, "BRL", mode="receipt"), int)
    current().step("round", round_up, "BRL", order, mode="receipt")  # type: ignore[arg-type]
    return current().downstream_key("charge")


@dataclass
class Event:
    id: int
    merchant_id: int


def send_pix(amount: int) -> str:
    raise exceptions.RetryAfter(timedelta(minutes=1))


def find_pix(amount: int) -> Happened[str] | DidNotHappen:
    return Happened("e2e") if amount else DidNotHappen()


@once(
    "notify",
    key=lambda event: event.id,
    serial_by=lambda event: event.merchant_id,
    mode="resumable",
    resume_within=None,
    time_limit=None,
    queue="webhooks",
)
def notify(event: Event) -> None:
    step = current().step
    soon = timedelta(minutes=10)
    sent = step("pix", send_pix, 5, mode="reservation", lookup=find_pix, settles_within=soon)
    assert_type(sent, str)
    step("pix", round_up, 5, "BRL", mode="reservation", lookup=find_pix)  # type: ignore[arg-type]
    assert_type(charge.cancel(1), bool)
    charge.cancel("1")  # type: ignore[arg-type]


class Billing:
    @once("refund", key=lambda self, order: order, mode="receipt")
    def refund(self, order: int) -> bool:
        return True


def once_keeps_a_functions_types() -> None:
    assert_type(charge(1), str)
    assert_type(Billing().refund(order=1), bool)
    charge("1")  # type: ignore[arg-type]
    charge.record("1")  # type: ignore[arg-type]
    assert_type(charge.later(order=1), None)
    assert_type(charge.after(timedelta(hours=1), 1), None)
    charge.later("1")  # type: ignore[arg-type]
    charge.later()  # type: ignore[call-arg]
    charge.after(timedelta(hours=1), "1")  # type: ignore[arg-type]
    charge.after(60, 1)  # type: ignore[arg-type]


def decorated_handlers_keep_their_types(view: Transfers, request: Request) -> None:
    assert_type(view.post(request), Response)
    view.put(request, pk="1")  # type: ignore[arg-type]


def mistakes() -> None:
    current().notes()  # type: ignore[attr-defined]
    once("charge", key=str, mode="reciept")  # type: ignore[arg-type]
    idempotent(requird=True)  # type: ignore[call-overload]
    idempotent(presets.RECEIPT, wait=5)  # type: ignore[call-overload]
    idempotent(mode="reciept")  # type: ignore[call-overload]
    presets.RECEIPT.replace(retension=None)  # type: ignore[call-arg]
    presets.RECEIPT.replace(required="yes")  # type: ignore[arg-type]
    presets.RECEIPT.replace(required=company)  # type: ignore[arg-type]
    presets.RECEIPT.replace(scope="user")  # type: ignore[arg-type]
