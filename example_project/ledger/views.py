from typing import Any

from django.db.models import Q
from drf_spectacular.utils import extend_schema
from rest_framework import mixins, viewsets
from rest_framework.decorators import action
from rest_framework.exceptions import PermissionDenied, ValidationError
from rest_framework.response import Response

from django_idempotency import idempotent, presets

from . import money, provider, serializers
from .models import Account, Customer, Membership, Payout, Transfer


def company_of(request: Any) -> str:
    if membership := Membership.objects.filter(user=request.user).first():
        return str(membership.company_id)
    raise PermissionDenied("You belong to no company.")


class AppendOnlyViewSet(mixins.CreateModelMixin, viewsets.ReadOnlyModelViewSet):
    request: Any


class AccountViewSet(viewsets.ReadOnlyModelViewSet):
    queryset = Account.objects.order_by("pk")
    serializer_class = serializers.AccountSerializer

    def filter_queryset(self, queryset: Any) -> Any:
        return queryset.filter(owner=self.request.user)


# All that a transfer does is in one database, so it gets a receipt: exactly once.
@idempotent(presets.RECEIPT)
class TransferViewSet(AppendOnlyViewSet):
    queryset = Transfer.objects.order_by("pk")
    serializer_class = serializers.TransferSerializer

    def filter_queryset(self, queryset: Any) -> Any:
        user = self.request.user
        return queryset.filter(Q(source__owner=user) | Q(target__owner=user))

    def perform_create(self, serializer: Any) -> None:
        serializer.instance = money.transfer(
            command_id=self.request.idempotency.command_id, **serializer.validated_data
        )

    @extend_schema(request=None, responses={201: serializers.TransferSerializer})
    @action(detail=True, methods=["post"])
    def refund(self, request: Any, pk: str) -> Response:
        original = Transfer.objects.select_for_update().get(pk=self.get_object().pk)
        self._require_owner(original.target_id)
        if original.refund_of_id or Transfer.objects.filter(refund_of=original).exists():
            raise ValidationError("This transfer is a refund, or has one already.")
        refund = money.transfer(
            source=original.target,
            target=original.source,
            amount=original.amount,
            refund_of=original,
            command_id=request.idempotency.command_id,
        )
        return Response(self.get_serializer(refund).data, status=201)

    def authorize_replay(self, request: Any) -> None:
        # The serializer and the handler check the paying account, and a replay runs neither.
        is_refund = self.action == "refund"
        self._require_owner(self.get_object().target_id if is_refund else request.data["source"])

    def _require_owner(self, account_id: int) -> None:
        if not Account.objects.filter(pk=account_id, owner=self.request.user).exists():
            raise PermissionDenied("The paying account is not yours.")


@idempotent(presets.RESERVATION)
class CustomerViewSet(viewsets.ModelViewSet):
    queryset = Customer.objects.order_by("pk")
    serializer_class = serializers.CustomerSerializer

    def filter_queryset(self, queryset: Any) -> Any:
        return queryset.filter(company=company_of(self.request))

    def perform_create(self, serializer: Any) -> None:
        serializer.save(company_id=company_of(self.request))


# No rollback can undo a provider's payment, so a payout gets a reservation: at most once.
@idempotent(presets.RESERVATION, required=True)
class PayoutViewSet(AppendOnlyViewSet):
    queryset = Payout.objects.order_by("pk")
    serializer_class = serializers.PayoutSerializer

    def filter_queryset(self, queryset: Any) -> Any:
        return queryset.filter(account__owner=self.request.user)

    def perform_create(self, serializer: Any) -> None:
        idempotency = self.request.idempotency
        key = idempotency.downstream_key("payout")
        payout = serializer.instance = money.hold_payout(
            key, command_id=idempotency.command_id, **serializer.validated_data
        )
        idempotency.note(provider_key=key, amount=payout.amount, destination=payout.destination)
        try:
            reference = provider.pay(key=key, amount=payout.amount, destination=payout.destination)
        except provider.Declined as error:
            money.cancel_payout(key)
            idempotency.mark_no_effect()
            raise ValidationError({"destination": [str(error)]}) from error
        idempotency.note(provider_reference=reference)
        money.confirm_payout(payout, reference)
