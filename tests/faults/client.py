"""What the clients ask for. Each operation follows from the seed and its number."""

import json
import random
from typing import NamedTuple
from urllib.parse import urlencode
from uuid import UUID

CALLERS, ACCOUNTS_EACH = 4, 5
# Each route's weight.
ALL_ROUTES = {"transfers": 10, "payouts": 10, "checkout": 10}
ALL_ROUTES |= dict.fromkeys(["task", "view", "form", "ninja", "async"], 14)
_CSRF_SECRET = "c" * 32


def accounts_of(caller):
    return range((caller - 1) * ACCOUNTS_EACH + 1, caller * ACCOUNTS_EACH + 1)


class Operation(NamedTuple):
    route: str
    key: str
    caller: int
    source: int
    target: int
    amount: int
    # How many copies of it are sent at once.
    copies: int

    def request(self, session):
        media_type, body = self._body()
        headers = {
            "Host": "127.0.0.1",
            "Authorization": f"Token token-{self.caller}",
            "Cookie": f"sessionid={session}; csrftoken={_CSRF_SECRET}",
            "X-CSRFToken": _CSRF_SECRET,
            "Idempotency-Key": self.key,
            "Content-Type": media_type,
            "Content-Length": len(body),
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST /{self.route}/ HTTP/1.1\r\n{lines}\r\n{body}".encode()

    def _body(self):
        fields = {"amount": self.amount, "reference": self.key}
        match self.route:
            case "transfers":
                fields |= {"source": self.source, "target": self.target}
            case "payouts":
                fields |= {"account": self.source, "destination": f"{self.caller}:{self.key}"}
            case "checkout":
                fields |= {"card": self.key, "email": f"{self.key}@example.com"}
            case route:
                fields["target"] = self.target
                if route == "form":
                    fields["idempotency_key"] = self.key
                return "application/x-www-form-urlencoded", urlencode(fields)
        return "application/json", json.dumps(fields)


def sharing_a_key(seed, number, routes):
    """One operation for each caller, all with the same key and, where possible, the same body."""
    dice = random.Random(f"{seed}:{number}")
    [route] = dice.choices(list(routes), list(routes.values()))
    key = str(UUID(int=dice.getrandbits(128), version=4))
    target, amount = dice.randint(1, CALLERS * ACCOUNTS_EACH), dice.randint(1, 20)
    operations = []
    for caller in range(1, CALLERS + 1):
        source, copies = dice.choice(accounts_of(caller)), dice.choice([1, 1, 1, 2, 3])
        operations.append(Operation(route, key, caller, source, target, amount, copies))
    return operations
