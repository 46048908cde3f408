"""Detects this processor's features, and benchmarks alternative kernels on it."""

import functools
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from threadpoolctl import ThreadpoolController

from gric_ray.models.cache import cached

_ROUNDS = 12
_SWITCH_BELOW = 0.85  # another candidate must take less than this share of the first one's time


@functools.cache
def _model_and_flags() -> frozenset[str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return frozenset(word for line in lines if line.startswith(("model name", "flags")) for word in line.split())


def key() -> object:
    """Identify the processor for cache keys, since several machines may share one cache."""
    return sorted(_model_and_flags())


def has_bf16() -> bool:
    """Tell whether the processor has bf16 instructions, and oneDNN is allowed to use them."""
    is_disabled = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith(("SSE", "AVX2"))
    return "avx512_bf16" in _model_and_flags() and not is_disabled


def fastest(what: object, candidates: Callable[[], Mapping[str, Callable[[], object]]]) -> str:
    """Benchmark the candidates, and return the name of the first unless another is clearly faster.

    The result is cached under `what`, so that every later run makes the same choice.
    """

    def benchmark(folder: Path) -> None:
        runners = candidates()
        best = dict.fromkeys(runners, float("inf"))
        for name in list(runners) * _ROUNDS:
            start = time.perf_counter()
            runners[name]()
            best[name] = min(best[name], time.perf_counter() - start)
        best[next(iter(best))] *= _SWITCH_BELOW
        (folder / "winner").write_text(min(best, key=best.__getitem__))

    return (cached("races", (what, key()), benchmark) / "winner").read_text()


def numpy_threads() -> ThreadpoolController:
    """Return the control of NumPy's BLAS threads. Unlike `threadpool_limits`, it leaves torch's as a block set them."""
    return ThreadpoolController().select(internal_api="openblas")
