"""A job that gets nowhere says what it waits for, and in the end gives up."""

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

_FIRST_WORD_SECONDS = 30
_LOOK_EVERY_SECONDS = 1

_timeout = ContextVar("timeout", default=DEFAULT_STALL_TIMEOUT)


@contextmanager
def at_most(seconds: float) -> Iterator[None]:
    token = _timeout.set(seconds)
    try:
        yield
    finally:
        _timeout.reset(token)


class Stall:
    """The time since the job last got anywhere. It speaks whenever that has doubled."""

    def __init__(self) -> None:
        self.timeout = _timeout.get()
        self.end()

    def end(self) -> None:
        self._since, self._next_word = time.monotonic(), min(_FIRST_WORD_SECONDS, self.timeout / 2)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since

    def say(self, what: Callable[[], str]) -> None:
        if self.seconds > self._next_word:
            log.warning(
                "Waiting for %s: %.0f s so far, of at most %g (--stall-timeout).", what(), self.seconds, self.timeout
            )
            self._next_word *= 2

    def error(self, what: str) -> GricRayError:
        waited = f"gave up after {self.timeout:g} s (--stall-timeout) of waiting for {what}"
        return GricRayError(f"{waited}; the same command goes on from here")


def room_for(needs: Mapping[str, float]) -> str:
    """In words: what is waited for, and what the cluster has of it."""
    total, free = ray.cluster_resources(), ray.available_resources()
    has = (f"{total.get(kind, 0):g} {kind}s, {free.get(kind, 0):g} free" for kind in needs)
    return f"a node with a free {' and '.join(needs)} (the cluster has {'; '.join(has)})"


def fetch(results: Sequence[Any], needs: Mapping[str, float] | None = None) -> list[Any]:
    """`ray.get`, for tasks that may take any time while the cluster has a CPU; or for brief ones with these `needs`."""
    stall, wanted = Stall(), needs or {"CPU": 1}
    while ray.wait(list(results), num_returns=len(results), timeout=_LOOK_EVERY_SECONDS)[1]:
        if not needs and ray.cluster_resources().get("CPU"):
            stall.end()
        if stall.seconds > stall.timeout:
            for result in results:
                ray.cancel(result)
            raise stall.error(room_for(wanted))
        stall.say(lambda: room_for(wanted))
    return ray.get(list(results))
