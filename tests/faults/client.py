"""What a client can ask of the ledger over HTTP, and what it is told."""

import hmac
import json
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple
from urllib.parse import urlencode

CALLERS, ACCOUNTS_EACH = 4, 5
ACCOUNTS = CALLERS * ACCOUNTS_EACH
# There is a product for each account's number. The provider refuses to pay this one's seller.
CLOSED_SELLER = ACCOUNTS
_CSRF_SECRET = "c" * 32
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


def accounts_of(caller):
    return range((caller - 1) * ACCOUNTS_EACH + 1, caller * ACCOUNTS_EACH + 1)


class Operation(NamedTuple):
    route: str
    key: str
    caller: int = 1
    source: int = 1
    target: int = 2
    amount: int = 1
    card: str = "visa"

    def body(self):
        fields = {"amount": self.amount, "reference": self.key}
        match self.route:
            case "transfers":
                fields |= {"source": self.source, "target": self.target}
            case "payouts":
                fields |= {"account": self.source, "destination": f"{self.caller}:{self.key}"}
            case "checkout" | "orders":
                fields |= {"card": f"{self.card}-{self.key}", "email": f"{self.key}@example.com"}
                fields |= {"product": self.target, "quantity": self.amount}
            case "payout-batches":
                destinations = f"{self.caller}:{self.key}", "closed"
                payouts = [{"amount": self.amount, "destination": each} for each in destinations]
                fields = {"account": self.source, "payouts": payouts}
            case route:
                fields["target"] = self.target
                if route == "form":
                    fields["idempotency_key"] = self.key
                return "application/x-www-form-urlencoded", urlencode(fields)
        return "application/json", json.dumps(fields)


class Answer(NamedTuple):
    """Status 0 is no answer at all."""

    status: int = 0
    data: dict = {}
    replayed: bool = False
    served_by: str = ""

    @property
    def row(self):
        """The id of the row that a success names."""
        return self.data.get("id")

    def __str__(self):
        detail = "replayed" if self.replayed else self.data.get("code", "")
        return f"{self.status or 'nothing'} {detail}".strip()


def send(server, operation, **headers):
    media_type, body = operation.body()
    headers = {f"X-{name.replace('_', '-')}": value for name, value in headers.items()}
    headers |= {
        "Authorization": f"Token token-{operation.caller}",
        "Cookie": f"sessionid=session-{operation.caller}; csrftoken={_CSRF_SECRET}",
        "X-CSRFToken": _CSRF_SECRET,
        "Idempotency-Key": operation.key,
        "Content-Type": media_type,
    }
    return _post(server, f"/{operation.route}/", body, headers)


def send_webhook(server, **event):
    body = json.dumps(event)
    signature = hmac.new(b"only-for-the-example", body.encode(), "sha256").hexdigest()
    headers = {"Content-Type": "application/json", "X-Signature": signature}
    return _post(server, "/webhooks/charges/", body, headers)


def _post(server, path, body, headers):
    try:
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
            connection.request("POST", path, body, headers)
            response = connection.getresponse()
            content, headers = response.read(), response.headers
    except (ConnectionError, HTTPException):
        return Answer()
    data = json.loads(content) if "json" in headers.get("Content-Type", "") else {}
    if "Location" in headers:
        data["id"] = int(headers["Location"].removeprefix("/sent/"))
    return Answer(response.status, data, "Idempotent-Replay" in headers, headers["Served-By"])


def transfer(server, key, **headers):
    return send(server, Operation("transfers", key), **headers)


def payout(server, key, **headers):
    return send(server, Operation("payouts", key), **headers)


def checkout(server, key, **headers):
    return send(server, Operation("checkout", key, card="direct"), **headers)


def call_a_person(server):
    """The names of the records that were indeterminate. The mails among them are now settled."""
    return send(server, Operation("person", "")).data["waiting"]


def is_setback(answer):
    return answer.status in (0, 500, 503)


def retried(request, *, while_=is_setback, seconds=30):
    pause, deadline = _FIRST_PAUSE, time.monotonic() + seconds
    while while_(answer := request()) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)
    return answer


def settled(request):
    """The answer once the key is no longer in progress."""
    return retried(request, while_=lambda answer: str(answer).endswith("in_progress"))
