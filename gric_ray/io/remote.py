"""Sends requests to remote stores: picks the file system for a URL, retries transient failures and explains errors."""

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
_S3_HINT = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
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

_filesystems: dict[tuple[str, int, bool], Any] = {}
_anonymous_hosts: set[str] = set()  # buckets that this process found no credentials for, until one denies a request


class _MissingCredentialsError(Exception):
    """The lookup found no AWS credentials, and the bucket denied an anonymous request."""


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def without_query(url: str) -> str:
    """Strip the query from an HTTP URL, since it hides the file's suffix and may hold a secret."""
    return url.partition("?")[0] if is_web(url) else url


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def _open_filesystem(host: str, anonymous: bool) -> Any:
    """Open a new file system for a host. An S3 one looks up its credentials once, at its first request."""
    if host == "web":
        from gric_ray.io.web import Web

        return Web(CONNECTIONS)
    options: dict[str, Any] = {"use_listings_cache": False}
    if is_s3(store := host.rpartition("::")[2]):
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        s3 = {"config_kwargs": {"max_pool_connections": CONNECTIONS} | configured} | (
            {"anon": True} if anonymous else {}
        )
        fresh = {"skip_instance_cache": True}  # fsspec's own cache would give back an instance whose lookup had missed
        options |= fresh | (s3 if store == host else {store.partition("://")[0]: s3 | fresh})
    try:
        return fsspec.url_to_fs(host, **options)[0]
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot open {host}: {first_line(error)}") from error


def _cache_key(host: str, anonymous: bool) -> tuple[str, int, bool]:
    """Return a file system's key. All S3 buckets share one file system, and a forked process needs its own."""
    return host.rpartition("/")[0] if is_s3(host) else host, os.getpid(), anonymous


def _split_host(url: str) -> tuple[str, str]:
    """Split a URL into its scheme and bucket (with any fsspec chain in front), and the last URL of the chain."""
    chain, _, last = url.rpartition("::") if re.match(r"\w+::", url) else ("", "", url)
    return f"{chain}::" * bool(chain) + "/".join(last.split("/")[:3]), last


def filesystem(url: str, *, anonymous: bool = False) -> tuple[Any, str]:
    """Return the file system of a remote `url`, and the path inside it."""
    host, last = ("web", url) if is_web(url) else _split_host(url)
    if (fs := _filesystems.get(key := _cache_key(host, anonymous))) is None:
        fs = _filesystems.setdefault(key, _open_filesystem(host, anonymous))
    return fs, url if is_web(url) else fs._strip_protocol(last)


def request(url: str, action: Callable[[Any, str], T], seconds: float) -> T:
    """Run `action(fs, path)` on a remote store, retrying transient failures for up to `seconds`."""
    stop = tenacity.stop_after_delay(seconds) | tenacity.stop_after_attempt(_HTTP_TRIES if is_web(url) else 10**6)
    attempts = tenacity.Retrying(
        retry=_is_transient, wait=tenacity.wait_random_exponential(0.2, max=5), stop=stop, reraise=True
    )
    try:
        return attempts(_attempt, url, action)
    except Exception as error:
        if _is_denial(error):
            hint = _DENIAL_HINTS.get(url.partition("://")[0], "check the credentials")
            raise PermissionError(
                f"access to {without_query(url)} is denied ({_server_reason(error, url)}); {hint}"
            ) from error
        if isinstance(error, (*_PERMANENT_ERRORS, MemoryError, InputError)):
            raise
        if _lacks_credentials(error):
            role = (
                "the EC2 metadata service gave no instance role"
                if _uses_instance_role()
                else "for an EC2 instance role, set AWS_EC2_METADATA_DISABLED=false"
            )
            raise StorageError(f"no credentials for {url}: {_S3_HINT}; {role}") from error
        raise StorageError(f"cannot reach {without_query(url)}: {_server_reason(error, url)}") from error


def _attempt(url: str, action: Callable[[Any, str], T]) -> T:
    """Run `action` once. Without AWS credentials it runs anonymously, in case the bucket is public.

    botocore gives the EC2 metadata service one try of one second, so a busy node may find no credentials although it
    has a role. Anonymous access therefore lasts only until it is denied, and the next attempt looks them up again.
    """
    host = _split_host(url)[0]
    if host not in _anonymous_hosts:
        fs, path = filesystem(url)
        try:
            return action(fs, path)
        except Exception as error:
            if type(error).__name__ != "NoCredentialsError":
                raise
        if _filesystems.get(key := _cache_key(host, False)) is fs:  # or another thread has replaced it already
            _filesystems.pop(key, None)
        _anonymous_hosts.add(host)
    try:
        return action(*filesystem(url, anonymous=True))
    except PermissionError as error:
        _anonymous_hosts.discard(host)
        raise _MissingCredentialsError from error


def _uses_instance_role() -> bool:
    """Tell whether botocore asks the EC2 metadata service for credentials when it finds none elsewhere."""
    return os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"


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
    return isinstance(error, _MissingCredentialsError) or type(error).__name__ == "PartialCredentialsError"


def _is_transient(state: tenacity.RetryCallState) -> bool:
    """Tell whether a failed request is worth another try."""
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, _MissingCredentialsError):
        return _uses_instance_role() or state.attempt_number < _TRIES_WHEN_DENIED
    if _is_denial(error):
        return state.attempt_number < _TRIES_WHEN_DENIED
    final = (*_PERMANENT_ERRORS, ValueError, NotImplementedError, AttributeError, MemoryError)
    return isinstance(error, Exception) and not isinstance(error, final) and not _lacks_credentials(error)
