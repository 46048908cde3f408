"""Forwards warnings from workers, whose own logs nobody reads, to the driver's log."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import ray

from gric_ray.errors import first_line

log = logging.getLogger(__name__)

MAX_WARNINGS = 20  # distinct warnings kept from one task or one encoding pass

_handler: ContextVar[Callable[[str], None]] = ContextVar("handler", default=log.warning)
_captured: dict[str, None] = {}


class _CaptureHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _capture(record.getMessage())


def _capture(message: str) -> None:
    if len(_captured) < MAX_WARNINGS:
        _captured[message] = None


@functools.cache
def start_capture() -> None:
    """Start capturing our warnings and those of libraries for `collect`. It does nothing on the driver."""
    if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        logging.getLogger("gric_ray").addHandler(_CaptureHandler(logging.WARNING))
        warnings.showwarning = lambda what, kind, *_, **__: _capture(
            f"On a worker, {kind.__name__}: {first_line(what)}"
        )


def collect() -> list[str]:
    """Return and clear the warnings that this worker has captured."""
    messages = list(_captured)
    for message in messages:
        _captured.pop(message, None)
    return messages


def report(*messages: str | None) -> None:
    """Report warnings on the driver, skipping any that are None."""
    for message in filter(None, messages):
        _handler.get()(message)


@contextmanager
def reporting_to(handler: Callable[[str], None]) -> Iterator[None]:
    """Send reported warnings to `handler` instead of the log, within the block."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
