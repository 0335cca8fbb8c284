"""Endpoints for clients that were written against someone else's contract."""

import hmac
from typing import Any

from django.conf import settings
from django.core.mail import send_mail
from drf_spectacular.utils import extend_schema
from rest_framework.decorators import action
from rest_framework.permissions import BasePermission
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from django_idempotency import idempotency_exempt, idempotent, presets, scopes

from . import money, serializers
from .models import CreditBatch
from .views import AppendOnlyViewSet, CustomerViewSet, company_of


@idempotent(presets.LIQI, required=True)
class CreditBatchViewSet(AppendOnlyViewSet):
    queryset = CreditBatch.objects.order_by("pk")
    serializer_class = serializers.CreditBatchSerializer

    def filter_queryset(self, queryset: Any) -> Any:
        return queryset.filter(owner=self.request.user)

    def perform_create(self, serializer: Any) -> None:
        serializer.save(owner=self.request.user)


@idempotent(presets.MUCANDA, scope=company_of)
class CompanyCustomerViewSet(CustomerViewSet):
    @extend_schema(request=None, responses={204: None})
    @action(detail=True, methods=["post"])
    @idempotency_exempt
    def email(self, request: Request, pk: str) -> Response:
        send_mail("Your statement", "Nothing is owed.", None, [self.get_object().email])
        return Response(status=204)


# A permission runs before the key is claimed, so a forged delivery cannot use up an event id.
class HasValidSignature(BasePermission):
    def has_permission(self, request: Request, view: APIView) -> bool:
        expected = hmac.new(settings.WEBHOOK_SECRET.encode(), request.body, "sha256").hexdigest()
        given = request.headers.get("X-Signature", "")
        return hmac.compare_digest(expected.encode(), given.encode())


def event_id(request: Request) -> object:
    return request.data.get("id") if isinstance(request.data, dict) else None


@idempotent(presets.WEBHOOK, key_from=event_id, scope=scopes.shared("bank"))
class DepositWebhook(APIView):
    authentication_classes = []
    permission_classes = [HasValidSignature]

    @extend_schema(request=serializers.DepositEventSerializer, responses={204: None})
    def post(self, request: Any) -> Response:
        event = serializers.DepositEventSerializer(data=request.data)
        event.is_valid(raise_exception=True)
        money.deposit(command_id=request.idempotency.command_id, **event.validated_data)
        return Response(status=204)
