from rest_framework.routers import SimpleRouter

from django_idempotency import presets
from example_project.ledger.views import PayoutViewSet, TransferViewSet
from tests.faults import views

from .protection import variant

router = SimpleRouter()
router.register("transfers", variant(TransferViewSet, presets.RECEIPT))
router.register("payouts", variant(PayoutViewSet, presets.RESERVATION, required=True))
urlpatterns = [*router.urls, *views.urlpatterns]
