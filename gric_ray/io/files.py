"""Reads and writes local paths and fsspec URLs, with retries, atomic writes and one-line errors."""

import contextlib
import io
import os
import re
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from gric_ray.errors import InputError, StorageError, first_line
from gric_ray.io import remote
from gric_ray.io.remote import CONNECTIONS, filesystem
from gric_ray.io.remote import is_web as is_web
from gric_ray.io.remote import without_query as without_query

T = TypeVar("T")
R = TypeVar("R")

RETRY_SECONDS = 60
READ_AHEAD_BYTES = 128 << 20
TEMPORARY = re.compile(r"\.gric-ray-[0-9a-f]{32}\.tmp")

# These stores publish an object atomically, so an upload needs no temporary name.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "az"}


def normalise_path(path: str | os.PathLike[str]) -> str:
    """Normalise a path to a URL or an absolute local path, with no trailing slash."""
    text = os.fspath(path).removeprefix("file://")
    if not text:
        raise InputError("a path is empty")
    if text.startswith("memory://"):
        raise InputError(f"{text} is in the memory of one process, where the workers cannot read it")
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def is_local(url: str) -> bool:
    return "://" not in url


def name_on_disk(path: str) -> bytes:
    """Turn a printable path back into the bytes of the file's name.

    Bytes that are not UTF-8 are printed as escapes such as \\xe9. These are undone, unless a file has that literal
    name.
    """
    literal = path.encode(errors="surrogateescape")
    if b"\\x" not in literal or not is_local(path) or os.path.lexists(literal):
        return literal
    return re.sub(rb"\\x([89a-f][0-9a-f])", lambda escaped: bytes.fromhex(escaped[1].decode()), literal)


def is_same(a: str, b: str) -> bool:
    """Tell whether two paths are the same file or folder, following local links."""
    return os.path.realpath(a) == os.path.realpath(b) if is_local(a) and is_local(b) else a == b


def request(url: str, action: Callable[[Any, str], T]) -> T:
    """Run `action(fs, path)` on a remote store, retrying transient failures for `RETRY_SECONDS`."""
    return remote.request(url, action, RETRY_SECONDS)


def read(url: str) -> bytes:
    return Path(url).read_bytes() if is_local(url) else request(url, lambda fs, path: fs.cat_file(path))


def read_if_present(url: str) -> bytes | None:
    try:
        return read(url)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_range(url: str, start: int, size: int) -> bytes:
    """Read `size` bytes from the offset `start`, or fewer if the file ends first."""
    if not size:
        return b""
    if not is_local(url):
        uncached = {"cache_type": "none"} if url.startswith("hf://") else {}  # else it reads 5 MB ahead
        return request(url, lambda fs, path: fs.cat_file(path, start=start, end=start + size, **uncached))
    with open(url, "rb") as file:
        file.seek(start)
        return file.read(size)


class _RemoteFile(io.RawIOBase):
    """A seekable file object over a remote URL.

    Each read is a retried request, so a parser never mistakes a network failure for a damaged file.
    """

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = read_range(self._url, self._position, max(0, min(len(buffer), self._size - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def threaded_map(action: Callable[[T], R], work: Iterable[T], size: Callable[[T], int] = lambda _: 0) -> Iterator[R]:
    """Map `action` over `work` in a thread pool, in order, so that the latencies of remote requests overlap.

    `size` gives the bytes of each result, which keeps the read-ahead near `READ_AHEAD_BYTES`.
    """
    waiting: deque[tuple[Future[R], int]] = deque()
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for piece in work:
            waiting.append((pool.submit(action, piece), size(piece)))
            while len(waiting) > CONNECTIONS or sum(n for _, n in waiting) > READ_AHEAD_BYTES:
                yield waiting.popleft()[0].result()
        for future, _ in waiting:
            yield future.result()


def map_requests(url: str, action: Callable[[T], R], work: Iterable[T]) -> Iterator[R]:
    """Map small requests over `work`: concurrently if `url` is remote, else serially, since threads would cost time."""
    return map(action, work) if is_local(url) else threaded_map(action, work)


def open_file(url: str, size: int, *, read_ahead: int = 1 << 16) -> BinaryIO:
    """Open a local or remote file of a known `size` for seekable binary reading."""
    return open(url, "rb") if is_local(url) else io.BufferedReader(_RemoteFile(url, size), read_ahead)


def write(url: str, data: bytes) -> None:
    """Write a file atomically: a reader finds either the old file or the whole new one."""
    if is_local(url):
        with writing(url) as file:
            file.write(data)
    else:
        with _reporting_write_errors(url):
            _upload(url, lambda fs, path: fs.pipe_file(path, data))


@contextlib.contextmanager
def writing(url: str) -> Iterator[BinaryIO]:
    """Open a file for an atomic write of contents too large for memory. An error in the block leaves the old file."""
    with _reporting_write_errors(url), contextlib.ExitStack() as stack:
        if is_local(url):
            os.makedirs(os.path.dirname(url), exist_ok=True)
            temporary = _temporary_beside(url)
            stack.callback(remove, temporary)
        else:
            temporary = f"{stack.enter_context(tempfile.TemporaryDirectory())}/upload"
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if is_local(url):
            os.replace(temporary, url)
        else:
            _upload(url, lambda fs, path: fs.put_file(temporary, path))


@contextlib.contextmanager
def _reporting_write_errors(url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {url}: {error.strerror or first_line(error)}") from error


def _temporary_beside(url: str) -> str:
    return f"{url.rpartition('/')[0]}/.gric-ray-{uuid.uuid4().hex}.tmp"


def _upload(url: str, put: Callable[[Any, str], object]) -> None:
    if url.partition("://")[0] in _OBJECT_STORES:
        request(url, put)
        return
    temporary = _temporary_beside(url)
    request(url, lambda fs, path: fs.makedirs(fs._parent(path), exist_ok=True))
    request(temporary, put)
    request(url, lambda fs, path: fs.mv(filesystem(temporary)[1], path))


def remove(url: str) -> None:
    """Delete a file if it exists."""
    with contextlib.suppress(FileNotFoundError):
        if is_local(url):
            os.remove(url)
        else:
            request(url, lambda fs, path: fs.rm_file(path))


def sizes(folder: str) -> dict[str, int]:
    """List the entries directly inside `folder`, with their sizes. A missing folder is empty."""
    try:
        if is_local(folder):
            return dict(_local_sizes(folder))
        entries = request(folder, lambda fs, path: fs.ls(path, detail=True))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] or 0 for entry in entries}


def _local_sizes(folder: str) -> Iterator[tuple[str, int]]:
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # a temporary file that was renamed meanwhile
            yield entry.name, entry.stat(follow_symlinks=False).st_size
