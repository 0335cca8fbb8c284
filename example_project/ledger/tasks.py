"""Work for a task queue or for cron, either of which may deliver it twice."""

from datetime import date

from django_idempotency import current, once

from . import money
from .models import Account


@once("interest.pay", key=lambda account_id, month: (account_id, month), mode="receipt")
def pay_interest(account_id: int, month: date) -> int:
    """Add one per cent, and give the amount. `month` is its first day."""
    account = Account.objects.select_for_update().get(pk=account_id)
    deposit = money.deposit(
        account=account,
        amount=account.balance // 100,
        reference=f"interest {month:%Y-%m}",
        command_id=current().command_id,
    )
    return deposit.amount
