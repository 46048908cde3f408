"""Requests to remote stores: which file system serves a URL, what is worth another try, and what to tell the user."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec
import tenacity

from gric_ray.errors import InputError, StorageError, first_line

T = TypeVar("T")

CONNECTIONS = 64
# A store denies a request now and then, as when a role's keys are renewed; wrong keys must still fail soon.
_TRIES_WHEN_DENIED = 4
_TRIES_ON_THE_WEB = 6  # a list of URLs has dead ones, and each would cost a minute
_ANSWERS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_S3_KEYS = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
    "for an EC2 instance role, set AWS_EC2_METADATA_DISABLED=false"
)
_GOOGLE = (
    "give the account storage.objects.get and list, and name its key in GOOGLE_APPLICATION_CREDENTIALS; "
    "on a Google machine, set NO_GCE_CHECK=false"
)
_CURES = {
    "gs": _GOOGLE,
    "gcs": _GOOGLE,
    "hf": "accept its terms on the hub, and set HF_TOKEN",
    "http": "if the URL is signed, it may have expired",
    "https": "if the URL is signed, it may have expired",
}

_public: set[str] = set()  # buckets that this process has no credentials for


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def plain(url: str) -> str:
    """Without the query of a web address, which hides the file's suffix and may hold a secret."""
    return url.partition("?")[0] if is_web(url) else url


@functools.cache
def _filesystem(host: str, process: int, anonymous: bool) -> Any:
    if host == "web":
        from gric_ray.io.web import Web

        return Web(CONNECTIONS)
    options: dict[str, Any] = {"use_listings_cache": False}
    if host.startswith(("s3://", "s3a://")):
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options |= {"config_kwargs": {"max_pool_connections": CONNECTIONS} | configured} | (
            {"anon": True} if anonymous else {}
        )
    try:
        return fsspec.url_to_fs(host, **options)[0]
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot open {host}: {first_line(error)}") from error


def _host(url: str) -> tuple[str, str]:
    chain, _, last = url.rpartition("::") if re.match(r"\w+::", url) else ("", "", url)
    return f"{chain}::" * bool(chain) + "/".join(last.split("/")[:3]), last


def filesystem(url: str) -> tuple[Any, str]:
    """The file system of a remote `url`, and the path inside it."""
    if is_web(url):
        return _filesystem("web", os.getpid(), False), url
    host, last = _host(url)
    fs = _filesystem(host, os.getpid(), host in _public)
    return fs, fs._strip_protocol(last)


def request(url: str, action: Callable[[Any, str], T], seconds: float) -> T:
    """Run `action(fs, path)` on a remote store, trying again for some `seconds` while the failure may pass."""
    (fs, path), host = filesystem(url), _host(url)[0]
    stop = tenacity.stop_after_delay(seconds) | tenacity.stop_after_attempt(_TRIES_ON_THE_WEB if is_web(url) else 10**6)
    attempts = tenacity.Retrying(
        retry=_is_transient, wait=tenacity.wait_random_exponential(0.2, max=5), stop=stop, reraise=True
    )
    was_public = host in _public
    try:
        return attempts(action, fs, path)
    except Exception as error:
        if _is_denial(error) and was_public:
            _public.discard(host)
            _filesystem.cache_clear()
            raise StorageError(f"no credentials for {url}: {_S3_KEYS}") from error
        if _is_denial(error):
            cure = _CURES.get(url.partition("://")[0], "check the credentials")
            raise PermissionError(f"access to {plain(url)} is denied ({_said(error, url)}); {cure}") from error
        if isinstance(error, (*_ANSWERS, MemoryError, InputError)):
            raise
        if type(error).__name__ == "NoCredentialsError" and not was_public:
            _public.add(host)
            return request(url, action, seconds)
        if _lacks_credentials(error):
            raise StorageError(f"no credentials for {url}: {_S3_KEYS}") from error
        raise StorageError(f"cannot reach {plain(url)}: {_said(error, url)}") from error


def _said(error: Exception, url: str) -> str:
    """gcsfs gives the server's reason on the second line."""
    text = str(error).partition("\n")[2] if str(error).startswith("Forbidden: ") else ""
    return (text.strip()[:300] or first_line(error)).replace(url[len(plain(url)) :], "")


def _is_denial(error: BaseException | None) -> bool:
    """gcsfs raises a bare OSError for 403, and it and the hub errors of their own that carry the status."""
    status = getattr(error, "code", None) or getattr(getattr(error, "response", None), "status_code", None)
    return isinstance(error, PermissionError) or status in (401, 403) or str(error).startswith("Forbidden: ")


def _lacks_credentials(error: BaseException) -> bool:
    return type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError")


def _is_transient(state: tenacity.RetryCallState) -> bool:
    error = state.outcome.exception() if state.outcome else None
    if _is_denial(error):
        return state.attempt_number < _TRIES_WHEN_DENIED
    final = (*_ANSWERS, ValueError, NotImplementedError, AttributeError, MemoryError)
    return isinstance(error, Exception) and not isinstance(error, final) and not _lacks_credentials(error)
