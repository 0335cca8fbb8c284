"""One request queues up to 500 payouts. Each is then made, or retried, by itself."""

from typing import Any

from django_idempotency import current, idempotent, once, presets

from . import money, provider
from .models import BatchPayout, PayoutBatch
from .serializers import PayoutBatchSerializer
from .views import AppendOnlyViewSet


@idempotent(presets.RECEIPT)
class PayoutBatchViewSet(AppendOnlyViewSet):
    """A GET of the batch gives its progress."""

    queryset = PayoutBatch.objects.order_by("pk")
    serializer_class = PayoutBatchSerializer

    def filter_queryset(self, queryset: Any) -> Any:
        return queryset.filter(account__owner=self.request.user)

    def perform_create(self, serializer: Any) -> None:
        batch = serializer.instance = money.hold_batch(**serializer.validated_data)
        for payout in batch.payouts.all():
            pay_out.later(payout.pk)


@once("batch.pay_out", key=lambda payout_id: payout_id, mode="resumable")
def pay_out(payout_id: int) -> None:
    payout, step = BatchPayout.objects.get(pk=payout_id), current().step
    reference = step("transfer", transfer, payout.amount, payout.destination, mode="resumable")
    step("close", money.close_batch_payout, payout_id, reference, mode="receipt")


def transfer(amount: int, destination: str) -> str | None:
    key = current().downstream_key()
    try:
        return provider.transfer(key=key, amount=amount, destination=destination)
    except provider.Declined:
        return None
