"""Whether two detectors are one fit. The false-alarm rate is no part of a fit."""

import dataclasses
from typing import Any

import numpy as np

from gric_ray.detection.detector import Detector
from gric_ray.detection.methods import Method
from gric_ray.errors import InputError
from gric_ray.io.serialisation import digest

_ROUNDING = 1e-9  # of an array's largest entry; whitening magnifies the 1e-16 of the sums behind it


def fit_digest(detector: Detector) -> str:
    return digest(dataclasses.replace(detector, false_alarm_rate=0))


def stored_equivalent(detector: Detector, folder: str) -> Detector | None:
    """The fit in `folder` at this detector's rate, if only rounding tells the two apart.

    The last digits of a fit depend on the cluster's size, the processor and the release.
    """
    try:
        stored = dataclasses.replace(Detector.load(folder), false_alarm_rate=detector.false_alarm_rate)
    except InputError:
        return None
    return stored if _alike(stored, detector) else None


def _alike(a: Any, b: Any, *, in_method: bool = False) -> bool:
    """Rounding can turn the eigenvectors in a method's matrices, so its calibration scores speak for those."""
    if isinstance(a, np.ndarray | float) and isinstance(b, np.ndarray | float):
        if np.shape(a) != np.shape(b):
            return False
        if in_method and np.ndim(a) > 1:
            return True
        difference = np.abs(np.subtract(a, b, dtype=np.float64)).max(initial=0)
        return bool(difference <= _ROUNDING * float(np.abs(a).max(initial=0)))
    if dataclasses.is_dataclass(a):
        fields = [tuple(getattr(value, field.name, None) for field in dataclasses.fields(a)) for value in (a, b)]
        return type(a) is type(b) and _alike(*fields, in_method=in_method or isinstance(a, Method))
    if isinstance(a, dict):
        return _alike(tuple(a.items()), tuple(b.items()))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(_alike(x, y, in_method=in_method) for x, y in zip(a, b, strict=True))
    return bool(a == b)
