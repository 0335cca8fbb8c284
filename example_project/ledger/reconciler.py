from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from django_idempotency import reconciliation
from django_idempotency.models import Reservation

from . import money, provider
from .models import Payout
from .serializers import PayoutSerializer

# Safe only under a server that kills a request long before this, as gunicorn's sync workers do.
LONGEST_REQUEST = timedelta(hours=1)


def reconcile(reservation: Reservation, *, worker_stopped: bool = False) -> None:
    """Settles a payout by asking the provider. Anything else is left to a person."""
    if reservation.view_name != "payout-list":
        return
    # Decided before asking: a worker that is still alive can pay just after the provider's "no".
    now = timezone.now()
    ended_at = reservation.failed_at or reservation.created_at + LONGEST_REQUEST
    if worker_stopped:
        ended_at = min(ended_at, now)
    has_settled = now - ended_at >= provider.SETTLES_WITHIN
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
        elif has_settled:
            reconciliation.release(
                reservation, note="The provider has no such payout.", worker_stopped=True
            )
            money.cancel_payout(key)
