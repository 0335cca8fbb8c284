"""The only code that changes a balance."""

from typing import Any

from django.db import transaction
from django.db.models import F
from rest_framework.exceptions import ValidationError

from .models import Account, BatchPayout, Deposit, Payout, PayoutBatch, Transfer


@transaction.atomic
def transfer(*, source: Account, target: Account, amount: int, **details: Any) -> Transfer:
    # Locked in one order, so that two opposite transfers cannot deadlock.
    list(Account.objects.select_for_update().filter(pk__in=[source.pk, target.pk]).order_by("pk"))
    _debit(source.pk, amount)
    _credit(target.pk, amount)
    return Transfer.objects.create(source=source, target=target, amount=amount, **details)


@transaction.atomic
def deposit(*, account: Account, amount: int, **details: Any) -> Deposit:
    _credit(account.pk, amount)
    return Deposit.objects.create(account=account, amount=amount, **details)


@transaction.atomic
def hold_payout(provider_key: str, **details: Any) -> Payout:
    """Set the money aside. A retry after a release finds the first attempt's hold."""
    payout, created = Payout.objects.get_or_create(provider_key=provider_key, defaults=details)
    if created:
        _debit(payout.account_id, payout.amount)
    return payout


@transaction.atomic
def cancel_payout(provider_key: str) -> None:
    for payout in Payout.objects.select_for_update().filter(provider_key=provider_key):
        _credit(payout.account_id, payout.amount)
        payout.delete()


def confirm_payout(payout: Payout, provider_reference: str) -> None:
    payout.provider_reference = provider_reference
    payout.save(update_fields=["provider_reference"])


@transaction.atomic
def hold_batch(*, account: Account, payouts: list[dict[str, Any]]) -> PayoutBatch:
    _debit(account.pk, sum(payout["amount"] for payout in payouts))
    batch = PayoutBatch.objects.create(account=account)
    BatchPayout.objects.bulk_create(BatchPayout(batch=batch, **payout) for payout in payouts)
    return batch


@transaction.atomic
def close_batch_payout(payout_id: int, provider_reference: str | None) -> None:
    """Without a reference it was refused, and its amount goes back."""
    payout = BatchPayout.objects.get(pk=payout_id)
    if provider_reference:
        payout.status, payout.provider_reference = BatchPayout.Status.PAID, provider_reference
    else:
        payout.status = BatchPayout.Status.REFUSED
        _credit(payout.batch.account_id, payout.amount)
    payout.save()


def _debit(account_id: int, amount: int) -> None:
    funded = Account.objects.filter(pk=account_id, balance__gte=amount)
    if not funded.update(balance=F("balance") - amount):
        raise ValidationError({"amount": ["The account does not hold that much."]})


def _credit(account_id: int, amount: int) -> None:
    Account.objects.filter(pk=account_id).update(balance=F("balance") + amount)
