from django.db import transaction

from django_idempotency import reconciliation
from django_idempotency.models import Reservation

from . import money, provider
from .models import Payout
from .serializers import PayoutSerializer


def reconcile(reservation: Reservation, *, worker_stopped: bool = False) -> None:
    """Settle a payout by asking the provider. Anything else is left to a person."""
    if reservation.view_name != "payout-list":
        return
    key = reservation.downstream_key("payout")
    references = provider.references(key)
    # If someone else settles it first, the error takes the ledger's part back with it.
    with transaction.atomic():
        if references:
            payout = Payout.objects.get(provider_key=key)
            money.confirm_payout(payout, references[0])
            body = PayoutSerializer(payout).data
            reconciliation.complete(
                reservation, status=201, body=body, note=f"The provider has {references[0]}."
            )
        else:
            reconciliation.release(
                reservation, note="The provider has no such payout.", worker_stopped=worker_stopped
            )
            money.cancel_payout(key)
