"""Loopback servers: a relay that spoils requests on their way to S3, and a proxy that records and refuses."""

import contextlib
import itertools
import socket
import socketserver
import threading
from collections import Counter


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """A client that hangs up is no news here."""


@contextlib.contextmanager
def _serving(handle, port=0):
    with _Server(("127.0.0.1", port), lambda connection, *_: handle(connection)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


class Relay:
    """While `spoiling`, some requests get a 500 or 503, lose their connection, or have their answer cut."""

    FAULTS = ("500", None, None, "drop", None, None, None, "503", None, None, "cut", None, None)

    def __init__(self, port):
        self.spoiling, self.spoiled = False, Counter()
        self._port, self._turn = port, itertools.count()

    def serving(self, port):
        return _serving(self._handle, port)

    def _handle(self, client):
        cut = threading.Event()
        with socket.create_connection(("127.0.0.1", self._port)) as store:
            threading.Thread(target=self._answer, args=(store, client, cut), daemon=True).start()
            while data := client.recv(1 << 16):
                is_request = data.startswith((b"GET /", b"PUT /", b"HEAD /", b"DELETE /", b"POST /"))
                fault = self.FAULTS[next(self._turn) % len(self.FAULTS)] if self.spoiling and is_request else None
                self.spoiled[fault] += 1
                if fault in ("500", "503"):
                    client.sendall(
                        f"HTTP/1.1 {fault} Injected\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()
                    )
                if fault == "cut":
                    cut.set()
                elif fault:
                    break
                store.sendall(data)
            store.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _answer(store, client, cut):
        with contextlib.suppress(OSError):
            while data := store.recv(1 << 16):
                client.sendall(data[:-20] if cut.is_set() else data)
                if cut.is_set():
                    break
            client.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def recording_proxy():
    """Yields its URL and the first line of each request it got. It forwards nothing."""
    requests = []

    def handle(client):
        requests.append(client.recv(4096).decode(errors="replace").partition("\r\n")[0])
        client.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

    with _serving(handle) as url:
        yield url, requests
