"""How a layer that knows nothing of Ray has work on many files shared out."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class ParallelMap(Protocol):
    def __call__(self, action: Callable[[T], R], work: Iterable[T], /) -> Iterator[R]:
        """As `map`: lazy, and in order. `action` may run in another process, and more than once."""


def serially(action: Callable[[T], R], work: Iterable[T], /) -> Iterator[R]:
    return map(action, work)
