"""Stands between an app server and PostgreSQL, to cut their connection at a chosen statement."""

import select
import socket
import socketserver
import threading
from contextlib import suppress


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        with suppress(OSError), socket.create_connection(("127.0.0.1", proxy.target)) as server:
            while readable := select.select([client, server], [], [], 120)[0]:
                source = readable[0]
                if not (data := source.recv(65536)):
                    return
                if source is client and proxy.trigger and proxy.trigger in data:
                    proxy.trigger = None
                    if proxy.delivers:
                        server.sendall(data)
                        server.recv(65536)  # It is done, and the client will never hear so.
                    return
                (server if source is client else client).sendall(data)


class CuttingProxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.port, self.trigger = target, self.server_address[1], None
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def cut(self, when, statement):
        self.trigger, self.delivers = statement.encode(), when == "after"

    def __exit__(self, *exc_info):
        self.shutdown()
        super().__exit__(*exc_info)
