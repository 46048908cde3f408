"""Tells whether two detectors come from the same fit, ignoring their false-alarm rates."""

import dataclasses
from typing import Any

import numpy as np

from gric_ray.detection.detector import Detector
from gric_ray.detection.methods import Method
from gric_ray.errors import InputError
from gric_ray.io.serialisation import digest

_TOLERANCE = 1e-9  # relative to an array's largest entry; whitening magnifies the 1e-16 errors of sums


def fit_digest(detector: Detector) -> str:
    """Hash a detector without its false-alarm rate."""
    return digest(dataclasses.replace(detector, false_alarm_rate=0))


def stored_equivalent(detector: Detector, folder: str) -> Detector | None:
    """Return the detector saved in `folder`, at this one's false-alarm rate, if they differ only by rounding.

    The last digits of a fit depend on the cluster's size, the processor and the release.
    """
    try:
        stored = dataclasses.replace(Detector.load(folder), false_alarm_rate=detector.false_alarm_rate)
    except InputError:
        return None
    if detector.encoder and stored.encoder and stored.encoder.decoding is None:  # gric-ray 0.1 did not record it
        detector = dataclasses.replace(detector, encoder=dataclasses.replace(detector.encoder, decoding=None))
    if detector.trusted_files is None:  # the trusted images could not be read this time
        detector = dataclasses.replace(detector, trusted_files=stored.trusted_files)
    return stored if _nearly_equal(stored, detector) else None


def _nearly_equal(a: Any, b: Any, *, in_method: bool = False) -> bool:
    """Compare two values recursively, allowing for rounding errors.

    A method's matrices are compared only by shape, since rounding can rotate their eigenvectors. Its calibration scores
    are compared instead.
    """
    if isinstance(a, np.ndarray | float) and isinstance(b, np.ndarray | float):
        if np.shape(a) != np.shape(b):
            return False
        if in_method and np.ndim(a) > 1:
            return True
        difference = np.abs(np.subtract(a, b, dtype=np.float64)).max(initial=0)
        return bool(difference <= _TOLERANCE * float(np.abs(a).max(initial=0)))
    if dataclasses.is_dataclass(a):
        fields = [tuple(getattr(value, field.name, None) for field in dataclasses.fields(a)) for value in (a, b)]
        return type(a) is type(b) and _nearly_equal(*fields, in_method=in_method or isinstance(a, Method))
    if isinstance(a, dict):
        return _nearly_equal(tuple(a.items()), tuple(b.items()))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(_nearly_equal(x, y, in_method=in_method) for x, y in zip(a, b, strict=True))
    return bool(a == b)
