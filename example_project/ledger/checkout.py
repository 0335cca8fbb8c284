"""A checkout that finishes whatever crashes, and whether or not its client comes back.

The provider alone decides how a charge ends. Its answer, its webhook and our time limit each
learn that outcome and queue `settle`, so it makes no difference which of them comes first.
"""

from datetime import timedelta
from typing import Any

from django.core.mail import send_mail
from django.db.models import F
from drf_spectacular.utils import extend_schema
from rest_framework.exceptions import ValidationError
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from django_idempotency import current, idempotent, once, presets, scopes

from . import provider
from .contracts import HasValidSignature, event_id
from .models import Order, Product
from .serializers import ChargeEventSerializer, OrderSerializer
from .views import AppendOnlyViewSet

TIME_TO_CONFIRM = timedelta(hours=1)


@idempotent(presets.RECEIPT)
class OrderViewSet(AppendOnlyViewSet):
    queryset = Order.objects.order_by("pk")
    serializer_class = OrderSerializer

    def filter_queryset(self, queryset: Any) -> Any:
        return queryset.filter(owner=self.request.user)

    def perform_create(self, serializer: Any) -> None:
        product, quantity = (serializer.validated_data[name] for name in ("product", "quantity"))
        in_stock = Product.objects.filter(pk=product.pk, stock__gte=quantity)
        if not in_stock.update(stock=F("stock") - quantity):
            raise ValidationError({"quantity": ["There are not that many in stock."]})
        order = serializer.save(
            owner=self.request.user,
            amount=product.price * quantity,
            command_id=current().command_id,
        )
        collect.later(order.pk)  # Commits with the order and its receipt, or not at all.


@once("order.collect", key=lambda order_id: order_id, mode="resumable")
def collect(order_id: int) -> None:
    order, step = Order.objects.get(pk=order_id), current().step
    charge = step("charge", charge_card, order_id, order.amount, order.card, mode="resumable")
    if charge["status"] == "needs_confirmation":
        step("ask", ask_to_confirm, order_id, charge["id"], charge["url"], mode="receipt")
    else:
        settle.later(order_id, charge["id"], charge["status"])


def charge_card(order_id: int, amount: int, card: str) -> dict[str, str]:
    return provider.charge(key=current().downstream_key(), order=order_id, amount=amount, card=card)


def ask_to_confirm(order_id: int, charge_id: str, url: str) -> None:
    """The customer's bank wants 3-D Secure. The client finds the address on the order."""
    Order.objects.filter(pk=order_id, status=Order.Status.PENDING).update(confirm_at=url)
    expire.after(TIME_TO_CONFIRM, order_id, charge_id)


@idempotent(presets.WEBHOOK, key_from=event_id, scope=scopes.shared("cards"))
class ChargeWebhook(APIView):
    authentication_classes = []
    permission_classes = [HasValidSignature]

    @extend_schema(request=ChargeEventSerializer, responses={204: None})
    def post(self, request: Request) -> Response:
        serializer = ChargeEventSerializer(data=request.data)
        serializer.is_valid(raise_exception=True)
        event = serializer.validated_data
        if event["status"] != "needs_confirmation":
            settle.later(event["order"].pk, event["charge"], event["status"])
        return Response(status=204)


# It is safe to repeat at any time, so it needs no steps.
@once(
    "order.expire",
    key=lambda order_id, charge_id: order_id,
    mode="resumable",
    resume_within=None,
)
def expire(order_id: int, charge_id: str) -> None:
    # Cancel before freeing the stock: the customer may be paying now, or the webhook be lost.
    settle.later(order_id, charge_id, provider.cancel(charge_id))


@once("order.settle", key=lambda order_id, charge_id, outcome: order_id, mode="resumable")
def settle(order_id: int, charge_id: str, outcome: str) -> None:
    """`outcome` is the charge's: "paid", "declined" or "cancelled"."""
    order, step = Order.objects.get(pk=order_id), current().step
    if outcome == "paid":
        payout = step("payout", pay_seller, order.amount, order.product.seller, mode="resumable")
        if payout is None:
            step("refund", refund_card, charge_id, mode="resumable")
            outcome = "refunded"
    step("close", close, order_id, charge_id, outcome, mode="receipt")


def pay_seller(amount: int, seller: str) -> str | None:
    try:
        return provider.transfer(key=current().downstream_key(), amount=amount, destination=seller)
    except provider.Declined:
        return None  # An outcome, to be stored. After an exception the step would run again.


def refund_card(charge_id: str) -> None:
    provider.refund(key=current().downstream_key(), charge=charge_id)


def close(order_id: int, charge_id: str, status: str) -> None:
    order = Order.objects.get(pk=order_id)
    Order.objects.filter(pk=order_id).update(status=status, charge=charge_id, confirm_at="")
    if status != Order.Status.PAID:
        Product.objects.filter(pk=order.product_id).update(stock=F("stock") + order.quantity)
    notify.later(order_id)


# A mail server takes no key. So this runs at most once, and after a crash a person decides.
@once("order.notify", key=lambda order_id: order_id, mode="reservation")
def notify(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    text = f"{order.quantity} of {order.product}, for {order.amount} cents."
    send_mail(f"Order {order_id} is {order.status}", text, None, [order.email])
