"""Loopback servers: a relay that spoils requests on their way to S3, and a proxy that records and refuses."""

import contextlib
import socket
import socketserver
import threading
from typing import ClassVar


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
    """While it is `spoiling`, a request may get an error status, lose its connection, or have its answer cut."""

    ERRORS: ClassVar = {"403": (403, "AccessDenied"), "500": (500, "InternalError"), "SlowDown": (503, "SlowDown")}

    def __init__(self, port):
        self._port, self._choose = port, None

    def serving(self, port):
        return _serving(self._handle, port)

    @contextlib.contextmanager
    def spoiling(self, choose):
        """`choose` takes the start of a request, and gives one of ERRORS, drop, cut or None."""
        self._choose = choose
        try:
            yield
        finally:
            self._choose = None

    def _handle(self, client):
        cut = threading.Event()
        with socket.create_connection(("127.0.0.1", self._port)) as store:
            threading.Thread(target=self._answer, args=(store, client, cut), daemon=True).start()
            while data := client.recv(1 << 16):
                is_request = data.startswith((b"GET /", b"PUT /", b"HEAD /", b"DELETE /", b"POST /"))
                fault = choose(data[:2048]) if (choose := self._choose) and is_request else None
                if fault in self.ERRORS:
                    status, code = self.ERRORS[fault]
                    body = "" if data.startswith(b"HEAD") else f"<Error><Code>{code}</Code></Error>"
                    head = f"HTTP/1.1 {status} Injected\r\nContent-Length: {len(body)}\r\nConnection: close"
                    client.sendall(f"{head}\r\n\r\n{body}".encode())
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
