from rest_framework.routers import SimpleRouter

from django_idempotency import presets
from example_project.ledger.views import PayoutViewSet, TransferViewSet

from . import IS_RELEASE
from .protection import variant

router = SimpleRouter()
router.register("transfers", variant(TransferViewSet, presets.RECEIPT))
router.register("payouts", variant(PayoutViewSet, presets.RESERVATION, required=True))
urlpatterns = router.urls

if not IS_RELEASE:
    from . import views

    urlpatterns += views.urlpatterns
