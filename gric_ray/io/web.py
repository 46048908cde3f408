"""Reads files over HTTP.

fsspec's HTTP file system is not used: it reports any failure as a missing file, and assumes that servers honour Range.
"""

import ipaddress
import os
import re
import socket
import tempfile
import threading
from collections import OrderedDict
from typing import IO, Any

import requests

_TIMEOUT_SECONDS = 30
_CACHED_DOWNLOADS, _SMALL_BYTES = 4, 4 << 20


class Web:
    """A read-only HTTP file system with fsspec's method names. It never sends HEAD, which presigned URLs refuse."""

    def __init__(self, connections: int) -> None:
        self._session, self._lock = requests.Session(), threading.Lock()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=connections))
        self._downloads: OrderedDict[tuple[str, str], IO[bytes]] = OrderedDict()

    def info(self, url: str) -> dict[str, Any]:
        with self._get(url, "0-0") as response:
            headers, total = response.headers, re.search(r"/(\d+)$", response.headers.get("Content-Range", ""))
            if total or response.status_code == 416:
                size = int(total[1]) if total else 0
                _ = response.content  # reading the body lets the connection be reused
            elif response.status_code == 200 and "Content-Length" in headers and "Content-Encoding" not in headers:
                size = int(headers["Content-Length"])
            else:
                with self._get(url, None) as whole:
                    size = self._downloaded(url, whole).seek(0, os.SEEK_END)
            return {"type": "file", "size": size, "ETag": headers.get("ETag") or headers.get("Last-Modified")}

    def size(self, url: str) -> int:
        return int(self.info(url)["size"])

    def cat_file(self, url: str, start: int = 0, end: int | None = None) -> bytes:
        """Fetch a whole file, or a range of its bytes, also from a server that ignores Range."""
        with self._get(url, None if end is None else f"{start}-{end - 1}") as response:
            if response.status_code == 416:
                return b""
            if response.status_code == 206 or end is None:
                return response.content
            file = self._downloaded(url, response)
            return os.pread(file.fileno(), end - start, start)

    def _get(self, url: str, byte_range: str | None) -> requests.Response:
        """Send a GET request, and turn an error status into the exception that tells `remote` whether to retry."""
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={byte_range}"} if byte_range else {})
        response = self._session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
        if response.ok or response.status_code == 416:
            return response
        response.close()
        errors = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError, 410: FileNotFoundError}
        status = response.status_code
        raise errors.get(status, ConnectionError if status >= 500 or status in (408, 429) else ValueError)(
            f"HTTP {status}"
        )

    def _downloaded(self, url: str, response: requests.Response) -> IO[bytes]:
        """Download a response's whole body to a temporary file.

        Large files are cached, because otherwise each read from a shard would download all of it again.
        """
        key = url, " ".join(response.headers.get(name, "") for name in ("ETag", "Last-Modified", "Content-Length"))
        if cached := self._downloads.get(key):
            return cached
        file = tempfile.TemporaryFile()  # noqa: SIM115 (deleted with its last reference)
        file.writelines(response.iter_content(1 << 20))
        file.flush()
        if file.tell() > _SMALL_BYTES:
            with self._lock:
                self._downloads[key] = file
                if len(self._downloads) > _CACHED_DOWNLOADS:
                    self._downloads.popitem(last=False)
        return file


def listening_socket(host: str, port: int) -> socket.socket:
    """Listen on a name, or an IPv4 or IPv6 address. Raises OSError if the port is taken."""
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def is_loopback(host: str) -> bool:
    """Tell whether a host name or address can be reached only from this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
