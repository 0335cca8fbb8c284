"""The reconciliation console."""

from django.contrib import admin

from ..models import CommandReceipt, Reconciliation, Reservation
from ._audit import ReconciliationAdmin
from ._records import CommandReceiptAdmin, ReservationAdmin

__all__ = ["CommandReceiptAdmin", "ReconciliationAdmin", "ReservationAdmin"]

admin.site.register(Reservation, ReservationAdmin)
admin.site.register(CommandReceipt, CommandReceiptAdmin)
admin.site.register(Reconciliation, ReconciliationAdmin)
