"""The ledger through django-ninja."""

from typing import Any

from ninja import Field, NinjaAPI, Schema
from ninja.security import HttpBearer
from rest_framework.authtoken.models import Token

from django_idempotency import idempotent, presets

from .models import Account


class TokenAuth(HttpBearer):
    openapi_scheme = "token"

    async def authenticate(self, request: Any, token: str) -> Any:
        # The user, not the token: whatever this returns is whose key it is.
        tokens = Token.objects.filter(key=token, user__is_active=True).select_related("user")
        found = await tokens.afirst()
        return found and found.user


class AccountIn(Schema):
    name: str = Field(min_length=1, max_length=100, pattern=r"^[^\x00]*$")


class AccountOut(Schema):
    id: int
    name: str
    balance: int


api = NinjaAPI(title="Ledger", auth=TokenAuth(), urls_namespace="ninja")


@api.post("/accounts", response={201: AccountOut})
@idempotent(presets.RECEIPT)
async def open_account(request: Any, payload: AccountIn) -> Account:
    return await Account.objects.acreate(owner=request.auth, name=payload.name)
