"""HTTP as servers answer it. fsspec takes any failure for a missing file, and trusts a server to honour Range."""

import os
import re
import tempfile
import threading
from collections import OrderedDict
from typing import IO, Any

import requests

_TIMEOUT_SECONDS = 30
_KEPT_DOWNLOADS, _SMALL_BYTES = 4, 4 << 20


class Web:
    """The two methods of a file system that reading needs. It never asks with HEAD, which a presigned URL refuses."""

    def __init__(self, connections: int) -> None:
        self._session, self._lock = requests.Session(), threading.Lock()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=connections))
        self._downloads: OrderedDict[tuple[str, str], IO[bytes]] = OrderedDict()

    def info(self, url: str) -> dict[str, Any]:
        with self._get(url, "0-0") as answer:
            headers, total = answer.headers, re.search(r"/(\d+)$", answer.headers.get("Content-Range", ""))
            if total or answer.status_code == 416:
                size = int(total[1]) if total else 0
                _ = answer.content  # so that the connection serves again
            elif answer.status_code == 200 and "Content-Length" in headers and "Content-Encoding" not in headers:
                size = int(headers["Content-Length"])
            else:
                with self._get(url, None) as whole:
                    size = self._downloaded(url, whole).seek(0, os.SEEK_END)
            return {"type": "file", "size": size, "ETag": headers.get("ETag") or headers.get("Last-Modified")}

    def size(self, url: str) -> int:
        return int(self.info(url)["size"])

    def cat_file(self, url: str, start: int = 0, end: int | None = None) -> bytes:
        with self._get(url, None if end is None else f"{start}-{end - 1}") as answer:
            if answer.status_code == 416:
                return b""
            if answer.status_code == 206 or end is None:
                return answer.content
            file = self._downloaded(url, answer)
            return os.pread(file.fileno(), end - start, start)

    def _get(self, url: str, span: str | None) -> requests.Response:
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span}"} if span else {})
        answer = self._session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
        if answer.ok or answer.status_code == 416:
            return answer
        answer.close()
        errors = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError, 410: FileNotFoundError}
        status = answer.status_code
        raise errors.get(status, ConnectionError if status >= 500 or status in (408, 429) else ValueError)(
            f"HTTP {status}"
        )

    def _downloaded(self, url: str, answer: requests.Response) -> IO[bytes]:
        """The whole body, on disk. A large one is kept, or each piece of a shard would fetch all of it again."""
        key = url, " ".join(answer.headers.get(name, "") for name in ("ETag", "Last-Modified", "Content-Length"))
        if kept := self._downloads.get(key):
            return kept
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it goes with its last reference)
        file.writelines(answer.iter_content(1 << 20))
        file.flush()
        if file.tell() > _SMALL_BYTES:
            with self._lock:
                self._downloads[key] = file
                if len(self._downloads) > _KEPT_DOWNLOADS:
                    self._downloads.popitem(last=False)
        return file
