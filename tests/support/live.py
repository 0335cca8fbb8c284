"""The routes of the running test, served over real HTTP from a thread."""

import threading
from contextlib import contextmanager

from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler


class HangingUpHandler(WSGIRequestHandler):
    def handle_one_request(self):
        super().handle_one_request()
        self.close_connection = True


@contextmanager
def live_server(wrap=lambda application: application):
    with ThreadedWSGIServer(("127.0.0.1", 0), HangingUpHandler) as server:
        server.set_app(wrap(StaticFilesHandler(WSGIHandler())))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
