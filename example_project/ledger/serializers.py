from collections import Counter
from typing import Any

from rest_framework import serializers

from .models import (
    Account,
    BatchPayout,
    CreditBatch,
    Customer,
    Order,
    Payout,
    PayoutBatch,
    Transfer,
)

_MAX_CENTS = 2_000_000_000


class OwnAccountField(serializers.PrimaryKeyRelatedField):
    def get_queryset(self) -> Any:
        return Account.objects.filter(owner=self.context["request"].user)


class AccountSerializer(serializers.ModelSerializer):
    class Meta:
        model = Account
        fields = ["id", "name", "balance"]


class TransferSerializer(serializers.ModelSerializer):
    source = OwnAccountField()  # type: ignore[assignment]
    amount = serializers.IntegerField(min_value=1, max_value=_MAX_CENTS)

    class Meta:
        model = Transfer
        fields = ["id", "source", "target", "amount", "reference", "refund_of"]
        read_only_fields = ["refund_of"]


class PayoutSerializer(serializers.ModelSerializer):
    account = OwnAccountField()
    amount = serializers.IntegerField(min_value=1, max_value=_MAX_CENTS)

    class Meta:
        model = Payout
        fields = ["id", "account", "amount", "destination", "reference", "provider_reference"]
        read_only_fields = ["provider_reference"]


class BatchPayoutSerializer(serializers.Serializer):
    amount = serializers.IntegerField(min_value=1, max_value=_MAX_CENTS)
    destination = serializers.CharField(max_length=100)


class PayoutBatchSerializer(serializers.ModelSerializer):
    account = OwnAccountField()
    payouts = serializers.ListField(
        child=BatchPayoutSerializer(), min_length=1, max_length=500, write_only=True
    )
    progress = serializers.SerializerMethodField()

    class Meta:
        model = PayoutBatch
        fields = ["id", "account", "payouts", "progress"]

    def get_progress(self, batch: PayoutBatch) -> dict[str, int]:
        counts = Counter(batch.payouts.values_list("status", flat=True))
        return {status: counts[status] for status in BatchPayout.Status.values}


class OrderSerializer(serializers.ModelSerializer):
    quantity = serializers.IntegerField(min_value=1, max_value=100)

    class Meta:
        model = Order
        read_only_fields = ["amount", "status", "confirm_at", "charge"]
        fields = ["id", "product", "quantity", "card", "email", "reference", *read_only_fields]


class ChargeEventSerializer(serializers.Serializer):
    id = serializers.CharField(max_length=100)
    order = serializers.PrimaryKeyRelatedField(queryset=Order.objects.all())
    charge = serializers.CharField(max_length=100)
    status = serializers.ChoiceField(["needs_confirmation", "paid", "declined", "cancelled"])


class CustomerSerializer(serializers.ModelSerializer):
    class Meta:
        model = Customer
        fields = ["id", "name", "email"]


class CreditBatchSerializer(serializers.ModelSerializer):
    contracts = serializers.ListField(child=serializers.CharField(max_length=100), min_length=1)

    class Meta:
        model = CreditBatch
        fields = ["id", "contracts"]


class DepositEventSerializer(serializers.Serializer):
    id = serializers.CharField(max_length=100, source="reference")
    account = serializers.PrimaryKeyRelatedField(queryset=Account.objects.all())
    amount = serializers.IntegerField(min_value=1, max_value=_MAX_CENTS)
