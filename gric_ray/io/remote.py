"""Sends requests to remote stores: picks the file system for a URL, retries transient failures and explains errors."""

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
# A store may deny a valid request while a role's keys are renewed, but wrong keys must still fail quickly.
_TRIES_WHEN_DENIED = 4
_HTTP_TRIES = 6  # lists of URLs contain dead ones, and each would otherwise cost a minute
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_S3_HINT = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
    "for an EC2 instance role, set AWS_EC2_METADATA_DISABLED=false"
)
_GOOGLE_HINT = (
    "give the account storage.objects.get and list, and name its key in GOOGLE_APPLICATION_CREDENTIALS; "
    "on a Google machine, set NO_GCE_CHECK=false"
)
_DENIAL_HINTS = {
    "gs": _GOOGLE_HINT,
    "gcs": _GOOGLE_HINT,
    "hf": "accept its terms on the hub, and set HF_TOKEN",
    "http": "if the URL is signed, it may have expired",
    "https": "if the URL is signed, it may have expired",
}

_anonymous_hosts: set[str] = set()  # buckets that this process has no credentials for


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def without_query(url: str) -> str:
    """Strip the query from an HTTP URL, since it hides the file's suffix and may hold a secret."""
    return url.partition("?")[0] if is_web(url) else url


@functools.cache
def _filesystem(host: str, process: int, anonymous: bool) -> Any:
    """Open a host's file system. `process` is part of the cache key, so that a fork gets connections of its own."""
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


def _split_host(url: str) -> tuple[str, str]:
    """Split a URL into its scheme and bucket (with any fsspec chain in front), and the last URL of the chain."""
    chain, _, last = url.rpartition("::") if re.match(r"\w+::", url) else ("", "", url)
    return f"{chain}::" * bool(chain) + "/".join(last.split("/")[:3]), last


def filesystem(url: str) -> tuple[Any, str]:
    """Return the file system of a remote `url`, and the path inside it."""
    if is_web(url):
        return _filesystem("web", os.getpid(), False), url
    host, last = _split_host(url)
    fs = _filesystem(host, os.getpid(), host in _anonymous_hosts)
    return fs, fs._strip_protocol(last)


def request(url: str, action: Callable[[Any, str], T], seconds: float) -> T:
    """Run `action(fs, path)` on a remote store, retrying transient failures for up to `seconds`.

    Without credentials, an S3 bucket is tried again anonymously, in case it is public.
    """
    (fs, path), host = filesystem(url), _split_host(url)[0]
    stop = tenacity.stop_after_delay(seconds) | tenacity.stop_after_attempt(_HTTP_TRIES if is_web(url) else 10**6)
    attempts = tenacity.Retrying(
        retry=_is_transient, wait=tenacity.wait_random_exponential(0.2, max=5), stop=stop, reraise=True
    )
    was_anonymous = host in _anonymous_hosts
    try:
        return attempts(action, fs, path)
    except Exception as error:
        if _is_denial(error) and was_anonymous:
            _anonymous_hosts.discard(host)
            _filesystem.cache_clear()
            raise StorageError(f"no credentials for {url}: {_S3_HINT}") from error
        if _is_denial(error):
            hint = _DENIAL_HINTS.get(url.partition("://")[0], "check the credentials")
            raise PermissionError(
                f"access to {without_query(url)} is denied ({_server_reason(error, url)}); {hint}"
            ) from error
        if isinstance(error, (*_PERMANENT_ERRORS, MemoryError, InputError)):
            raise
        if type(error).__name__ == "NoCredentialsError" and not was_anonymous:
            _anonymous_hosts.add(host)
            return request(url, action, seconds)
        if _lacks_credentials(error):
            raise StorageError(f"no credentials for {url}: {_S3_HINT}") from error
        raise StorageError(f"cannot reach {without_query(url)}: {_server_reason(error, url)}") from error


def _server_reason(error: Exception, url: str) -> str:
    """Extract the server's reason from an error, without the URL's query. gcsfs puts the reason on the second line."""
    text = str(error).partition("\n")[2] if str(error).startswith("Forbidden: ") else ""
    return (text.strip()[:300] or first_line(error)).replace(url[len(without_query(url)) :], "")


def _is_denial(error: BaseException | None) -> bool:
    """Tell whether an error means "access denied".

    For a 403, gcsfs may raise a bare OSError. It and the Hugging Face Hub also have errors that carry the status.
    """
    status = getattr(error, "code", None) or getattr(getattr(error, "response", None), "status_code", None)
    return isinstance(error, PermissionError) or status in (401, 403) or str(error).startswith("Forbidden: ")


def _lacks_credentials(error: BaseException) -> bool:
    return type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError")


def _is_transient(state: tenacity.RetryCallState) -> bool:
    """Tell whether a failed request is worth another try."""
    error = state.outcome.exception() if state.outcome else None
    if _is_denial(error):
        return state.attempt_number < _TRIES_WHEN_DENIED
    final = (*_PERMANENT_ERRORS, ValueError, NotImplementedError, AttributeError, MemoryError)
    return isinstance(error, Exception) and not isinstance(error, final) and not _lacks_credentials(error)
