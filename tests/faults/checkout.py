"""A checkout that runs inside its request, with a step in each mode. It sells nothing in stock."""

from datetime import timedelta

from django.core.mail import send_mail
from rest_framework.response import Response
from rest_framework.views import APIView

from django_idempotency import current, presets
from example_project.ledger.checkout import charge_card
from example_project.ledger.models import Order

from .views import protected


# With a retention, so that the purge meets steps.
@protected(presets.RESUMABLE, retention=timedelta(days=1))
class Checkout(APIView):
    def post(self, request):
        return fulfil(current().step("order", lambda: _place(request), mode="receipt"))


def fulfil(order):
    step, pk = current().step, order["id"]
    charge = step("charge", charge_card, pk, order["amount"], order["card"], mode="resumable")
    step("paid", _mark_paid, pk, charge["id"], mode="receipt")
    step("mail", send_mail, f"Order {pk} is paid", "", None, [order["email"]], mode="reservation")
    return Response(order | {"charge": charge["id"]}, status=201)


def _place(request):
    details = {name: request.data[name] for name in ("amount", "card", "email", "reference")}
    order = Order.objects.create(
        **details, owner=request.user, product_id=1, quantity=0, command_id=current().command_id
    )
    return {"id": order.pk, **details}


def _mark_paid(order_id, charge_id):
    Order.objects.filter(pk=order_id).update(status="paid", charge=charge_id)
