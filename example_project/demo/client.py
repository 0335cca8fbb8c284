import json
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any


@dataclass(frozen=True)
class Answer:
    status: int
    replayed: bool
    data: Any

    def __str__(self) -> str:
        code = self.data.get("code", "") if self.status >= 400 and self.data else ""
        return f"{self.status} {'replayed' if self.replayed else code}".strip()


@dataclass(frozen=True)
class Client:
    port: int
    token: str

    def send(
        self, method: str, path: str, body: Any = None, *, key: str = "", fault: str = ""
    ) -> Answer | None:
        """The answer, or None if the connection ended without one."""
        headers = {
            "Authorization": f"Token {self.token}",
            "Content-Type": "application/json",
            "Connection": "close",
            "Idempotency-Key": key,
            "X-Demo-Fault": fault,
        }
        connection = HTTPConnection("127.0.0.1", self.port, timeout=20)
        try:
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            content = response.read()
        except ConnectionError:
            return None
        finally:
            connection.close()
        is_json = response.getheader("Content-Type") == "application/json"
        return Answer(
            status=response.status,
            replayed=response.getheader("Idempotent-Replay") == "true",
            data=json.loads(content) if is_json else None,
        )
