"""The reconciliation console."""

from django.contrib import admin
from django.db.models.signals import post_migrate

from ..models import CommandReceipt, QueuedCall, Reconciliation, Reservation
from ._audit import ReconciliationAdmin
from ._calls import QueuedCallAdmin
from ._permissions import translate_names
from ._records import CommandReceiptAdmin
from ._settling import ReservationAdmin

__all__ = ["CommandReceiptAdmin", "QueuedCallAdmin", "ReconciliationAdmin", "ReservationAdmin"]

admin.site.register(Reservation, ReservationAdmin)
admin.site.register(CommandReceipt, CommandReceiptAdmin)
admin.site.register(QueuedCall, QueuedCallAdmin)
admin.site.register(Reconciliation, ReconciliationAdmin)
post_migrate.connect(translate_names)
