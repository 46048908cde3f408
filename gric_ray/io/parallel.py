"""Defines the parallel map that lets code below the engine distribute its work without importing Ray."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class ParallelMap(Protocol):
    def __call__(self, action: Callable[[T], R], work: Iterable[T], /) -> Iterator[R]:
        """Apply `action` to each piece of work, lazily and in order.

        It may run in another process, and more than once.
        """


def serially(action: Callable[[T], R], work: Iterable[T], /) -> Iterator[R]:
    """Run a `ParallelMap` in this process, one piece at a time."""
    return map(action, work)
