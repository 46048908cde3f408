"""Conversions of stored pixel values that several file formats need."""

import numpy as np

from gric_ray.errors import BadImageError


def as_real_numbers(values: np.ndarray) -> np.ndarray:
    """Make values real numbers: booleans become 0 and 255, and complex numbers their magnitude."""
    if values.dtype.kind not in "buifc":
        raise BadImageError(f"not an image: its values are of the type {values.dtype}")
    return values * np.uint8(255) if values.dtype == bool else np.abs(values) if values.dtype.kind == "c" else values


def inverted(values: np.ndarray, bits: int) -> np.ndarray:
    """Invert values that are stored with white as their minimum."""
    return np.asarray(
        (2**bits - 1) - values if values.dtype.kind == "u" else ~values if values.dtype.kind == "i" else -values
    )
