"""Turns a reason for refusing into the response that a dialect asks for."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from django.core.serializers.json import DjangoJSONEncoder
from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.utils.translation import gettext, override

from .. import _codes
from .dialect import Dialect, Refusal
from .refusals import RETRY_AFTER, Worded
from .responses import FinalResponse


def word(
    refused: Worded, dialect: Dialect, request_id: str, request_headers: Mapping[str, str]
) -> Refusal:
    translate = translator(dialect.language) if dialect.language else gettext
    return Refusal(
        code=refused.code,
        status=dialect.statuses[refused.code],
        message=refused.message(translate),
        retryable=refused.code in _codes.RETRYABLE,
        request_id=request_id,
        original_request_id=refused.values.get("original_request_id"),
        request_headers=request_headers,
    )


def body(refusal: Refusal, dialect: Dialect) -> Mapping[str, Any]:
    return (dialect.refusal_body or default_body)(refusal)


def response(refusal: Refusal, dialect: Dialect, request: HttpRequest) -> HttpResponse:
    if dialect._refusal_template and not dialect.refusal_body:
        with override(dialect.language) if dialect.language else nullcontext():
            page = render_to_string(dialect._refusal_template, {"refusal": refusal}, request)
        return FinalResponse(page, status=refusal.status)
    content = json.dumps(body(refusal, dialect), cls=DjangoJSONEncoder)
    return FinalResponse(content, status=refusal.status, content_type=dialect.refusal_content_type)


def headers(refusal: Refusal, dialect: Dialect) -> dict[str, str]:
    return {
        **({"Retry-After": RETRY_AFTER} if refusal.retryable else {}),
        **(dialect.refusal_headers(refusal) if dialect.refusal_headers else {}),
    }


def default_body(refusal: Refusal) -> dict[str, str]:
    fields = {"detail": refusal.message, "code": refusal.code, "request_id": refusal.request_id}
    if refusal.original_request_id:
        fields["original_request_id"] = refusal.original_request_id
    return fields


def translator(language: str) -> Callable[[str], str]:
    """`translation.override` does nothing when USE_I18N is off, yet a contract still holds."""
    from django.utils.translation import trans_real

    return trans_real.translation(language).gettext
