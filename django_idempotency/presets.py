"""Ready-made policies, one for each wire contract."""

import re
import secrets
from datetime import timedelta
from http import HTTPStatus
from typing import Any

from django.utils.translation import gettext_lazy as _

from . import scopes
from ._engine.rules import DefaultRetention
from ._http.keys import ANY_UUID, KeyFormat, key_from_field
from ._http.policy import Policy
from ._http.refusals import Dialect, KeyInvalid, KeyRequired, Refusal
from .exceptions import Conflict, Indeterminate, InProgress, ResultGone, Unavailable

__all__ = [
    "FORM",
    "IETF",
    "LIQI",
    "MUCANDA",
    "RECEIPT",
    "RESERVATION",
    "RESUMABLE",
    "STRIPE",
    "WEBHOOK",
]

RESERVATION = Policy()

RECEIPT = Policy(mode="receipt", required=True, key_format=ANY_UUID, retention=None)

RESUMABLE = Policy(
    mode="resumable", required=True, retention=None, abandon_after=timedelta(minutes=1)
)

FORM = Policy(
    mode="receipt",
    methods={"POST"},
    required=True,
    key_format=ANY_UUID,
    key_from=key_from_field,
    scope=scopes._per_visitor,
    # The browser shows the answer to a double click's second post, so that one waits for it.
    wait=timedelta(seconds=10),
    dialect=Dialect(
        key_header=None, meta_command_id=False, _refusal_template="django_idempotency/refused.html"
    ),
)

WEBHOOK = Policy(
    mode="receipt",
    methods={"POST"},
    required=True,
    scope=scopes._unnamed_sender,
    # Senders change delivery metadata between attempts, so the event id alone decides.
    fingerprint=lambda request: b"",
    retention=DefaultRetention(days=30),
    wait=timedelta(seconds=10),
    dialect=Dialect(key_header=None, meta_command_id=False),
    _status_suffices=True,
)

LIQI = Policy(
    methods={"POST", "PUT", "PATCH"},
    key_format=KeyFormat(r"[A-Za-z0-9_.:/-]{1,64}", _("1 to 64 letters, digits or -_.:/")),
    dialect=Dialect(
        key_header="X-Idempotency-Key",
        replay_header="X-Idempotent-Replayed",
        meta_command_id=False,
        refusal_body=lambda refusal: {
            "statusCode": refusal.status,
            "message": refusal.message,
            "error": HTTPStatus(refusal.status).phrase,
        },
    ),
)

IETF = Policy(
    methods={"POST", "PATCH"},
    dialect=Dialect(
        quoted_key=True,
        replay_header="Idempotent-Replayed",
        meta_command_id=False,
        statuses={Conflict.code: 422, InProgress.code: 409},
        refusal_content_type="application/problem+json",
        refusal_body=lambda refusal: {
            "type": "about:blank",
            "title": HTTPStatus(refusal.status).phrase,
            "detail": refusal.message,
            "status": refusal.status,
            "code": refusal.code,
        },
    ),
)


def _stripe_error(refusal: Refusal) -> dict[str, Any]:
    kind = "api_error" if refusal.status >= 500 else "invalid_request_error"
    code = refusal.code
    if code == Conflict.code:
        kind = "idempotency_error"
    elif code == InProgress.code:
        code = "idempotency_key_in_use"
    return {"error": {"type": kind, "code": code, "message": refusal.message}}


STRIPE = Policy(
    methods={"POST"},
    dialect=Dialect(
        echo_key=True,
        _account="Stripe-Account",
        replay_header="Idempotent-Replayed",
        request_id_header="Request-Id",
        original_request_header="Original-Request",
        meta_command_id=False,
        statuses={
            Conflict.code: 400,
            InProgress.code: 409,
            Indeterminate.code: 500,
        },
        refusal_body=_stripe_error,
        refusal_headers=lambda refusal: {"Stripe-Should-Retry": str(refusal.retryable).lower()},
    ),
)

_MUCANDA_PROBLEMS = {
    KeyRequired.code: ("IDEMPOTENCIA_CHAVE_OBRIGATORIA", "Chave em falta"),
    KeyInvalid.code: ("IDEMPOTENCIA_CHAVE_INVALIDA", "Chave inválida"),
    Conflict.code: ("IDEMPOTENCIA_CONFLITO", "Conflito"),
    ResultGone.code: ("IDEMPOTENCIA_RESPOSTA_INDISPONIVEL", "Resposta indisponível"),
    InProgress.code: ("IDEMPOTENCIA_EM_CURSO", "Pedido em curso"),
    Indeterminate.code: ("IDEMPOTENCIA_INDETERMINADA", "Resultado indeterminado"),
    Unavailable.code: ("IDEMPOTENCIA_INDISPONIVEL", "Serviço indisponível"),
}
# W3C Trace Context forbids the version ff and ids of zeros alone.
_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
)


def _mucanda_problem(refusal: Refusal) -> dict[str, Any]:
    code, title = _MUCANDA_PROBLEMS[refusal.code]
    trace = refusal.request_headers.get("traceparent", "")
    if not _TRACEPARENT.fullmatch(trace):
        trace = f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-00"
    return {
        "title": title,
        "status": refusal.status,
        "detail": refusal.message,
        "codigo": code,
        "traceId": trace,
    }


MUCANDA = Policy(
    mode="receipt",
    methods={"POST", "PATCH"},
    key_format=KeyFormat(r"[A-Za-z0-9_-]{1,100}", "um texto de 1 a 100 letras, dígitos, - ou _"),
    scope=scopes._supplied_by_project,
    retention=DefaultRetention(hours=72),
    commit_client_errors=False,
    wait=timedelta(seconds=30),
    dialect=Dialect(
        replay_header="Idempotency-Replayed",
        meta_command_id=False,
        refusal_content_type="application/problem+json",
        refusal_body=_mucanda_problem,
        language="pt-br",
    ),
)
