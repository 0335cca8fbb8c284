import os
from datetime import timedelta

from django.urls import path
from rest_framework.routers import SimpleRouter

from django_idempotency import idempotency_exempt, idempotent
from example_project.ledger import checkout, views
from tests.support.api import Entries

from . import shards


def variant(view, decorator):
    return decorator(type(view.__name__, (view,), {}))


# A crashed payout should not hold a test up for five minutes.
protection = idempotent(abandon_after=timedelta(seconds=2))
if os.environ.get("FAULT_UNPROTECTED"):
    protection = idempotency_exempt

router = SimpleRouter()
router.register("transfers", variant(views.TransferViewSet, protection))
router.register("payouts", variant(views.PayoutViewSet, protection))
for mode in ("receipt", "reservation"):
    sharded = idempotent(mode=mode, using=lambda request: shards.current.get())
    router.register(mode, variant(Entries, sharded), basename=mode)
urlpatterns = [*router.urls, path("checkout/", checkout.Checkout.as_view(), name="checkout")]
