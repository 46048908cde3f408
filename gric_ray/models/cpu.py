"""What this machine's processor has, and which of several ways is quickest on it."""

import functools
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from gric_ray.models.cache import cached

_ROUNDS = 12
_WORTHWHILE = 0.85  # of the first way's time


@functools.cache
def _description() -> frozenset[str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return frozenset(word for line in lines if line.startswith(("model name", "flags")) for word in line.split())


def key() -> object:
    """A cache may be on a disk that several machines share."""
    return sorted(_description())


def has_bf16() -> bool:
    is_held_back = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith(("SSE", "AVX2"))
    return "avx512_bf16" in _description() and not is_held_back


def quickest(what: object, ways: Callable[[], Mapping[str, Callable[[], object]]]) -> str:
    """The first of the `ways`, unless another is clearly quicker. Timed once, so that every later run agrees."""

    def race(folder: Path) -> None:
        runners = ways()
        best = dict.fromkeys(runners, float("inf"))
        for name in list(runners) * _ROUNDS:
            start = time.perf_counter()
            runners[name]()
            best[name] = min(best[name], time.perf_counter() - start)
        best[next(iter(best))] *= _WORTHWHILE
        (folder / "winner").write_text(min(best, key=best.__getitem__))

    return (cached("races", (what, key()), race) / "winner").read_text()
