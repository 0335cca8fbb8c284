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
"""For a handler with effects outside the database. The key commits before the handler runs.

A key is optional, and is kept for 24 hours. This is the default policy.
"""

RECEIPT = Policy(mode="receipt", required=True, key_format=ANY_UUID, retention=None)
"""For a handler that only writes to one database. The key commits with those writes.

A key is required, must be a UUID, and is kept for ever.
"""

RESUMABLE = Policy(
    mode="resumable", required=True, retention=None, abandon_after=timedelta(minutes=1)
)
"""For a handler made of steps. After a crash, a retry goes on from the last finished one.

A key is required, and is kept for ever. An attempt counts as interrupted a minute after its last
step began.
"""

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
"""A receipt for an HTML form's POST. `{% idempotency_key %}` puts the required key in the form.

A key is kept for 24 hours. A duplicate waits for up to 10 seconds, and a refusal is a page.
"""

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
"""A receipt for each event's id, kept for 30 days. A repeat replays even if its body differs.

Give it `key_from`, which finds the id, and `scope`, which names the sender.
"""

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
"""Liqi's contract: a reservation for POST, PUT and PATCH, kept for 24 hours.

The key is optional, and goes in `X-Idempotency-Key`.
"""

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
"""The IETF's draft standard: a reservation for POST and PATCH, kept for 24 hours.

The key is optional, and may be quoted. Refusals are problem+json: 422 for a conflict, and 409 for
a simultaneous duplicate.
"""


def _stripe_error(refusal: Refusal) -> dict[str, Any]:
    if refusal.code == Conflict.code:
        kind = "idempotency_error"
    elif refusal.status >= 500:
        kind = "api_error"
    else:
        kind = "invalid_request_error"
    code = "idempotency_key_in_use" if refusal.code == InProgress.code else refusal.code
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
"""Stripe's contract: a reservation for POST, with an optional key that is kept for 24 hours.

Each `Stripe-Account` has its own keys. Refusals have Stripe's shape: 400 for a conflict, 409 for a
simultaneous duplicate, and 500 for an indeterminate key.
"""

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
"""Mucanda's contract: a receipt for POST and PATCH, with optional keys kept for 72 hours.

It needs a scope that names the company. Any 4xx rolls back, a duplicate waits for up to 30
seconds, and refusals are problem+json in Portuguese.
"""
