"""A checkout has effects in three places, so it goes in steps, and a retry finishes it."""

from typing import Any

from django.conf import settings
from django.core.mail import send_mail
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from django_idempotency import current, idempotent, presets

from . import provider
from .models import Order
from .serializers import OrderSerializer

OrderData = dict[str, Any]


@idempotent(presets.RESUMABLE, abandon_after=settings.CHECKOUT_ABANDON_AFTER)
class Checkout(APIView):
    @extend_schema(request=OrderSerializer, responses={201: OrderSerializer})
    def post(self, request: Request) -> Response:
        order = current().step("order", lambda: _place(request), mode="receipt")
        return Response(fulfil(order), status=201)


def fulfil(order: OrderData) -> OrderData:
    """All that follows the order's saving. It needs no request, so the reconciler runs it too."""
    step = current().step
    # The provider drops a repeated key, so this step is safe to run again. The mail is not.
    charge = step("charge", lambda: _charge(order), mode="resumable")
    if charge is None:
        return step("declined", lambda: _mark(order, Order.Status.DECLINED), mode="receipt")
    paid = step("paid", lambda: _mark(order, Order.Status.PAID, charge), mode="receipt")
    step("mail", lambda: _confirm(paid), mode="reservation")
    return paid


def _place(request: Request) -> OrderData:
    serializer = OrderSerializer(data=request.data)
    serializer.is_valid(raise_exception=True)
    serializer.save(owner=request.user, command_id=current().command_id)
    return dict(serializer.data)


def _charge(order: OrderData) -> str | None:
    key = current().downstream_key("charge")
    try:
        return provider.charge(key=key, amount=order["amount"], card=order["card"])
    except provider.Declined:
        return None  # An outcome, to be stored. An exception would have the retry ask again.


def _mark(order: OrderData, status: Order.Status, charge: str = "") -> OrderData:
    changes = {"status": status.value, "charge": charge}
    Order.objects.filter(pk=order["id"]).update(**changes)
    return order | changes


def _confirm(order: OrderData) -> None:
    text = f"We have charged {order['amount']} cents to your card."
    send_mail(f"Order {order['id']} is paid", text, None, [order["email"]])
