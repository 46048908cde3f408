"""Detects a job that makes no progress, logs what it is waiting for, and gives up after --stall-timeout."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import ray

from gric_ray.errors import GricRayError
from gric_ray.settings import DEFAULT_STALL_TIMEOUT

log = logging.getLogger(__name__)

_FIRST_WARNING_SECONDS = 30
_POLL_SECONDS = 1

_timeout = ContextVar("timeout", default=DEFAULT_STALL_TIMEOUT)


@contextmanager
def stall_timeout(seconds: float) -> Iterator[None]:
    """Set the stall timeout within the block."""
    token = _timeout.set(seconds)
    try:
        yield
    finally:
        _timeout.reset(token)


class Stall:
    """A timer of how long the job has made no progress."""

    def __init__(self) -> None:
        self.timeout = _timeout.get()
        self.reset()

    def reset(self) -> None:
        """Restart the timer, because the job has made progress."""
        self._since, self._next_warning = time.monotonic(), min(_FIRST_WARNING_SECONDS, self.timeout / 2)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since

    def warn_if_due(self, what: Callable[[], str]) -> None:
        """Log `what` the job is waiting for, if a warning is due. One is due each time the wait has doubled."""
        if self.seconds > self._next_warning:
            log.warning(
                "Waiting for %s: %.0f s so far, of at most %g (--stall-timeout).", what(), self.seconds, self.timeout
            )
            self._next_warning *= 2

    def error(self, what: str) -> GricRayError:
        """Build the error for a wait that has timed out."""
        waited = f"gave up after {self.timeout:g} s (--stall-timeout) of waiting for {what}"
        return GricRayError(f"{waited}; the same command goes on from here")


def describe_resource_wait(needs: Mapping[str, float]) -> str:
    """Describe the resources that the job is waiting for, and how much of them the cluster has."""
    total, free = ray.cluster_resources(), ray.available_resources()
    has = (f"{total.get(kind, 0):g} {kind}s, {free.get(kind, 0):g} free" for kind in needs)
    return f"a node with a free {' and '.join(needs)} (the cluster has {'; '.join(has)})"


def fetch(results: Sequence[Any], needs: Mapping[str, float] | None = None) -> list[Any]:
    """Get the results of tasks like `ray.get`, but give up if the cluster cannot run them.

    Without `needs`, the tasks may take any time as long as the cluster has a CPU. With `needs`, they are taken to be
    brief, so the whole wait counts as a stall.
    """
    stall, wanted = Stall(), needs or {"CPU": 1}
    while ray.wait(list(results), num_returns=len(results), timeout=_POLL_SECONDS)[1]:
        if not needs and ray.cluster_resources().get("CPU"):
            stall.reset()
        if stall.seconds > stall.timeout:
            for result in results:
                ray.cancel(result)
            raise stall.error(describe_resource_wait(wanted))
        stall.warn_if_due(lambda: describe_resource_wait(wanted))
    return ray.get(list(results))
