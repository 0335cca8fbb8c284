"""A merchant is paid by PIX, at a bank that takes no idempotency key."""

from datetime import timedelta

from django_idempotency import current, once
from django_idempotency.reconciliation import DidNotHappen, Happened

from . import providers
from .models import MerchantPayout

# The bank commits or drops a request within this time of receiving it.
SETTLES_WITHIN = timedelta(minutes=10)


@once("merchant.pay_out", key=lambda payout_id: payout_id, mode="resumable")
def pay_out(payout_id: int) -> None:
    payout = MerchantPayout.objects.get(pk=payout_id)
    end_to_end_id = current().step(
        "pix",
        send_pix,
        payout.merchant.pix_key,
        payout.amount,
        mode="reservation",
        lookup=find_pix,
        settles_within=SETTLES_WITHIN,
    )
    current().step("close", close_payout, payout_id, end_to_end_id, mode="receipt")


def send_pix(pix_key: str, amount: int) -> str:
    description = current().downstream_key()
    return providers.send_pix(pix_key=pix_key, amount=amount, description=description)


def find_pix(pix_key: str, amount: int) -> Happened[str] | DidNotHappen:
    found = providers.search_pix(description=current().downstream_key())
    return Happened(found[0]) if found else DidNotHappen()


def close_payout(payout_id: int, end_to_end_id: str) -> None:
    MerchantPayout.objects.filter(pk=payout_id).update(end_to_end_id=end_to_end_id)
