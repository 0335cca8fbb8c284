"""The reconciliation console."""

from django.contrib import admin
from django.db.models.signals import post_migrate

from ..models import CommandReceipt, Reconciliation, Reservation
from ._audit import ReconciliationAdmin
from ._permissions import translate_names
from ._records import CommandReceiptAdmin, ReservationAdmin

__all__ = ["CommandReceiptAdmin", "ReconciliationAdmin", "ReservationAdmin"]

admin.site.register(Reservation, ReservationAdmin)
admin.site.register(CommandReceipt, CommandReceiptAdmin)
admin.site.register(Reconciliation, ReconciliationAdmin)
post_migrate.connect(translate_names)
