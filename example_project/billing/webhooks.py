"""Each merchant gets its events in order, and one that hangs holds up only its own."""

import hmac
import json
import time
from dataclasses import asdict, dataclass
from urllib.request import Request, urlopen

from django_idempotency import once

from .models import Merchant

TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Event:
    id: str
    merchant_id: int
    kind: str
    invoice_id: int


@once(
    "merchant.notify",
    key=lambda event: event.id,
    serial_by=lambda event: event.merchant_id,
    mode="resumable",
    resume_within=None,  # Merchants drop a repeated event by its id.
    queue="webhooks",
)
def notify(event: Event) -> None:
    merchant = Merchant.objects.get(pk=event.merchant_id)
    body = json.dumps(asdict(event)).encode()
    headers = {"Content-Type": "application/json", "Signature": sign(merchant.webhook_secret, body)}
    urlopen(Request(merchant.webhook_url, body, headers), timeout=TIMEOUT_SECONDS).close()


def sign(secret: str, body: bytes) -> str:
    """The time is signed too, so that a merchant can refuse an old message."""
    now = int(time.time())
    digest = hmac.new(secret.encode(), f"{now}.".encode() + body, "sha256").hexdigest()
    return f"t={now},v1={digest}"
