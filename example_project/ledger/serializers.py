from typing import Any

from rest_framework import serializers

from .models import Account, CreditBatch, Customer, Order, Payout, Transfer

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


class OrderSerializer(serializers.ModelSerializer):
    amount = serializers.IntegerField(min_value=1, max_value=_MAX_CENTS)

    class Meta:
        model = Order
        fields = ["id", "amount", "card", "email", "reference", "status", "charge"]
        read_only_fields = ["status", "charge"]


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
