"""Just enough of an HTTP client, so that the processor's time goes to the servers."""

import asyncio
import json
from typing import NamedTuple


class Answer(NamedTuple):
    """Status 0 is no answer at all."""

    status: int = 0
    # The id of the row that a success names.
    row: int | None = None
    code: str = ""
    replayed: bool = False
    served_by: str = ""

    def __str__(self):
        detail = "replayed" if self.replayed else self.code
        return f"{self.status or 'nothing'} {detail}".strip()


async def send(port, request):
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(request)
            return await _read(reader)
        finally:
            writer.close()
    except (OSError, asyncio.IncompleteReadError):
        return Answer()


async def _read(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    status, headers = int(first.split()[1]), dict(line.split(": ", 1) for line in lines)
    body = await reader.readexactly(int(headers["Content-Length"]))
    data = json.loads(body) if "json" in headers["Content-Type"] else {}
    if "Location" in headers:
        data["id"] = int(headers["Location"].removeprefix("/sent/"))
    replayed, served_by = "Idempotent-Replay" in headers, headers.get("Served-By", "")
    return Answer(status, data.get("id"), data.get("code", ""), replayed, served_by)
