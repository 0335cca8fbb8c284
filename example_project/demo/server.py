"""The example on a loopback port, in a process of its own so that it can be killed."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Self

from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler

ROOT = Path(__file__).parents[2]


class Server:
    def __init__(self) -> None:
        self.port = 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def start(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(self.port)],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.process.stdout
        self.port = int(self.process.stdout.readline())

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()

    def restart(self) -> None:
        self.stop()
        self.start()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


class _RoomyServer(ThreadedWSGIServer):
    request_queue_size = 64


def _serve(port: int) -> None:
    import logging

    from example_project.wsgi import application

    from .faults import with_faults

    logging.disable()  # The demo tells of its failures itself.
    server = _RoomyServer(("127.0.0.1", port), _QuietHandler)
    server.set_app(with_faults(StaticFilesHandler(application)))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Nobody reads the pipe from here on.
    sys.stdin.read()  # Ends when the demo does, however it ends.


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
