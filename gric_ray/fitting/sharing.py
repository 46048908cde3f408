"""Matrix products that several detectors need from one batch are computed once."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gric_ray.fitting.rows import Array

# The arguments are kept beside each result, so that no other array can take their ids.
_KNOWN: ContextVar[dict[tuple[object, ...], tuple[Array, tuple[Array, ...]]]] = ContextVar("known")


@contextmanager
def sharing() -> Iterator[None]:
    """No array that a `shared` function was given may change inside the block."""
    token = _KNOWN.set({})
    try:
        yield
    finally:
        _KNOWN.reset(token)


def shared(function: Callable[..., Array]) -> Callable[..., Array]:
    """Inside `sharing`, a call with the very same arrays gets the first call's result, read-only."""

    @functools.wraps(function)
    def once(*arrays: Array) -> Array:
        known, key = _KNOWN.get(None), (function, *map(id, arrays))
        if known is None:
            return function(*arrays)
        if key not in known:
            known[key] = function(*arrays), arrays
            known[key][0].flags.writeable = False
        return known[key][0]

    return once


@shared
def dots(h: Array, vectors: Array) -> Array:
    """(n, d) and (m, d) to (n, m)."""
    return h @ vectors.T
