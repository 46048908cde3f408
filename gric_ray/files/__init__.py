"""Bytes in and out of local paths and fsspec URLs: retried, atomic, and failing in one clear line."""

import contextlib
import functools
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

import fsspec
import tenacity

from gric_ray.errors import InputError, StorageError, first_line

T = TypeVar("T")
R = TypeVar("R")

RETRY_SECONDS = 60
CONNECTIONS = 64
READ_AHEAD_BYTES = 128 << 20
TEMPORARY = re.compile(r"\.gric-ray-[0-9a-f]{32}\.tmp")

# A store denies a request now and then, as when a role's keys are renewed; wrong keys must still fail soon.
_TRIES_WHEN_DENIED = 4
# One request stores a whole object there, so no reader sees half of one.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "az"}
_ANSWERS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


def locate(path: str | os.PathLike[str]) -> str:
    """A URL, or an absolute local path, with no slash at the end."""
    text = os.fspath(path).removeprefix("file://")
    if not text:
        raise InputError("a path is empty")
    if text.startswith("memory://"):
        raise InputError(f"{text} exists in one process only, and the workers are other processes")
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def is_local(url: str) -> bool:
    return "://" not in url


@functools.cache
def _filesystem(scheme: str, process: int) -> fsspec.AbstractFileSystem:
    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme.startswith(("s3://", "s3a://")):
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": CONNECTIONS} | configured
    try:
        return fsspec.url_to_fs(scheme, **options)[0]
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot open {scheme}: {first_line(error)}") from error


def filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of a remote `url`, and the path inside it."""
    chain, _, last = url.rpartition("::") if re.match(r"\w+::", url) else ("", "", url)
    host = "/".join(last.split("/")[:3])
    fs = _filesystem(f"{chain}::{host}" if chain else host, os.getpid())
    return fs, fs._strip_protocol(last)


def request(url: str, action: Callable[[Any, str], T]) -> T:
    """Run `action(fs, path)` on a remote store, trying again while the failure may pass."""
    fs, path = filesystem(url)
    attempts = tenacity.Retrying(
        retry=_may_pass,
        wait=tenacity.wait_random_exponential(0.2, max=5),
        stop=tenacity.stop_after_delay(RETRY_SECONDS),
        reraise=True,
    )
    try:
        return attempts(action, fs, path)
    except PermissionError as error:
        raise PermissionError(f"access to {url} is denied ({first_line(error)}); check the credentials") from error
    except (*_ANSWERS, MemoryError):
        raise
    except Exception as error:
        if _lacks_credentials(error):
            raise StorageError(
                f"no credentials for {url}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
                "for an EC2 instance role, set AWS_EC2_METADATA_DISABLED=false"
            ) from error
        raise StorageError(f"cannot reach {url}: {first_line(error)}") from error


def _lacks_credentials(error: BaseException) -> bool:
    return type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError")


def _may_pass(state: tenacity.RetryCallState) -> bool:
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, PermissionError):
        return state.attempt_number < _TRIES_WHEN_DENIED
    final = (*_ANSWERS, ValueError, NotImplementedError, MemoryError)
    return isinstance(error, Exception) and not isinstance(error, final) and not _lacks_credentials(error)


def read(url: str) -> bytes:
    return Path(url).read_bytes() if is_local(url) else request(url, lambda fs, path: fs.cat_file(path))


def read_if_present(url: str) -> bytes | None:
    try:
        return read(url)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_range(url: str, start: int, size: int) -> bytes:
    if not size:
        return b""
    if not is_local(url):
        return request(url, lambda fs, path: fs.cat_file(path, start=start, end=start + size))
    with open(url, "rb") as file:
        file.seek(start)
        return file.read(size)


class _RemoteFile(io.RawIOBase):
    """Every read is a retried request, so a parser on top sees damage only where the file has it."""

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


def in_flight(action: Callable[[T], R], work: Iterable[T], size: Callable[[T], int] = lambda _: 0) -> Iterator[R]:
    """`map(action, work)` with many requests under way, so that a store's latency is paid once."""
    waiting: deque[tuple[Future[R], int]] = deque()
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for piece in work:
            waiting.append((pool.submit(action, piece), size(piece)))
            while len(waiting) > CONNECTIONS or sum(n for _, n in waiting) > READ_AHEAD_BYTES:
                yield waiting.popleft()[0].result()
        for future, _ in waiting:
            yield future.result()


def map_at(url: str, action: Callable[[T], R], work: Iterable[T]) -> Iterator[R]:
    """For small requests to the store of `url`. On a local disk, threads would only cost time."""
    return map(action, work) if is_local(url) else in_flight(action, work)


def open_file(url: str, size: int, *, read_ahead: int = 1 << 16) -> BinaryIO:
    return open(url, "rb") if is_local(url) else io.BufferedReader(_RemoteFile(url, size), read_ahead)


def write(url: str, data: bytes) -> None:
    """Replace the file at once: a reader finds the old one or the whole new one."""
    if is_local(url):
        with writing(url) as file:
            file.write(data)
    else:
        with _named_failure(url):
            _upload(url, lambda fs, path: fs.pipe_file(path, data))


@contextlib.contextmanager
def writing(url: str) -> Iterator[BinaryIO]:
    """`write` for contents that are too large to hold. An error in the block leaves the old file."""
    with _named_failure(url), contextlib.ExitStack() as stack:
        if is_local(url):
            os.makedirs(os.path.dirname(url), exist_ok=True)
            temporary = _beside(url)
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
def _named_failure(url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {url}: {error.strerror or first_line(error)}") from error


def _beside(url: str) -> str:
    return f"{url.rpartition('/')[0]}/.gric-ray-{uuid.uuid4().hex}.tmp"


def _upload(url: str, put: Callable[[Any, str], object]) -> None:
    if url.partition("://")[0] in _OBJECT_STORES:
        request(url, put)
        return
    temporary = _beside(url)
    request(url, lambda fs, path: fs.makedirs(fs._parent(path), exist_ok=True))
    request(temporary, put)
    request(url, lambda fs, path: fs.mv(filesystem(temporary)[1], path))


def remove(url: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if is_local(url):
            os.remove(url)
        else:
            request(url, lambda fs, path: fs.rm_file(path))


def sizes(folder: str) -> dict[str, int]:
    """The size of each entry directly inside `folder`, by name. Empty where there is no such folder."""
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
