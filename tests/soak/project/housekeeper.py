"""The reconciler and the purge, and a stand-in for the person who settles what they leave."""

from contextlib import suppress

from tests.faults.housekeeper import keep_house, worker_has_stopped


def settle_mails():
    """Anything else that needs a person stays blocked, and so fails the audit."""
    from django_idempotency import reconciliation
    from django_idempotency.models import Reservation
    from example_project.ledger import provider
    from example_project.ledger.models import Order

    for step in Reservation.objects.indeterminate().filter(view_name="checkout/mail"):
        if not (step.failure or worker_has_stopped(step)):
            continue
        order = Order.objects.get(command_id=step.operation.command_id)
        cause = step.failure or "its worker never reported back"
        with suppress(reconciliation.StateChanged):
            if f"Order {order.pk} is paid" in provider.mails(order.email):
                reconciliation.complete(step, result=None, by="person", note=f"{cause}; sent")
            else:
                note = f"{cause}; not sent"
                reconciliation.release(step, worker_stopped=True, by="person", note=note)


if __name__ == "__main__":
    keep_house(settle_mails, pause=1)
