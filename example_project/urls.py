from django.contrib import admin
from django.contrib.auth.views import LoginView, LogoutView
from django.urls import path
from drf_spectacular.views import SpectacularAPIView
from rest_framework.routers import SimpleRouter

from .ledger import api, batches, checkout, contracts, pages, views

router = SimpleRouter()
router.register("accounts", views.AccountViewSet)
router.register("transfers", views.TransferViewSet)
router.register("customers", views.CustomerViewSet)
router.register("payouts", views.PayoutViewSet)
router.register("payout-batches", batches.PayoutBatchViewSet)
router.register("orders", checkout.OrderViewSet)
router.register("credit-batches", contracts.CreditBatchViewSet)
router.register("clientes", contracts.CompanyCustomerViewSet, basename="cliente")

urlpatterns = [
    *router.urls,
    path("webhooks/charges/", checkout.ChargeWebhook.as_view(), name="charge-webhook"),
    path("webhooks/deposits/", contracts.DepositWebhook.as_view(), name="deposit-webhook"),
    path("send/", pages.SendMoney.as_view(), name="send-money"),
    path("send/<int:pk>/", pages.MoneySent.as_view(), name="money-sent"),
    path("login/", LoginView.as_view(template_name="ledger/login.html", next_page="send-money")),
    path("logout/", LogoutView.as_view(next_page="send-money"), name="logout"),
    path("ninja/", api.api.urls),
    path("schema/", SpectacularAPIView.as_view(), name="schema"),
    path("admin/", admin.site.urls),
]
