"""Carries warnings from workers, whose own logs nobody reads, into the job's."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import ray

from gric_ray.errors import first_line

log = logging.getLogger(__name__)

MOST = 20  # different ones, from one task or one pass

_note: ContextVar[Callable[[str], None]] = ContextVar("note", default=log.warning)
_heard: dict[str, None] = {}


class _Listener(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _hear(record.getMessage())


def _hear(message: str) -> None:
    if len(_heard) < MOST:
        _heard[message] = None


@functools.cache
def listen() -> None:
    """From now on, a worker keeps our warnings and those of the libraries for `collect`."""
    if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        logging.getLogger("gric_ray").addHandler(_Listener(logging.WARNING))
        warnings.showwarning = lambda what, kind, *_, **__: _hear(f"On a worker, {kind.__name__}: {first_line(what)}")


def collect() -> list[str]:
    messages = list(_heard)
    for message in messages:
        _heard.pop(message, None)
    return messages


def tell(*messages: str | None) -> None:
    for message in filter(None, messages):
        _note.get()(message)


@contextmanager
def told_to(note: Callable[[str], None]) -> Iterator[None]:
    token = _note.set(note)
    try:
        yield
    finally:
        _note.reset(token)
