from django.urls import path
from rest_framework.routers import SimpleRouter

from django_idempotency import idempotent, presets
from example_project.ledger.batches import PayoutBatchViewSet
from example_project.ledger.checkout import ChargeWebhook, OrderViewSet
from example_project.ledger.views import PayoutViewSet, TransferViewSet
from tests.support.api import Entries

from . import shards, views
from .checkout import Checkout
from .views import protected


def variant(view, decorator):
    return decorator(type(view.__name__, (view,), {}))


router = SimpleRouter()
router.register("transfers", variant(TransferViewSet, protected(presets.RECEIPT)))
router.register("payouts", variant(PayoutViewSet, protected(presets.RESERVATION, required=True)))
for mode in ("receipt", "reservation"):
    sharded = idempotent(mode=mode, using=lambda request: shards.current.get())
    router.register(mode, variant(Entries, sharded), basename=mode)
router.register("orders", OrderViewSet)
router.register("payout-batches", PayoutBatchViewSet)

urlpatterns = [
    *router.urls,
    path("checkout/", Checkout.as_view(), name="checkout"),
    path("webhooks/charges/", ChargeWebhook.as_view(), name="charge-webhook"),
    path("person/", views.person),
    path("work/", views.work_for_an_hour),
    path("view/", views.django_view),
    path("async/", views.async_view),
    path("ninja/", views.api.urls),
    path("form/", views.TransferPage.as_view()),
    path("task/", views.deliver_task),
]
