"""Measures the image statistics that an audit needs. They are taken while decoding, and stored with the embedding."""

import hashlib

import numpy as np
import pyarrow as pa
from PIL import Image

from gric_ray.data.decoding.decode import Region
from gric_ray.data.rows import Array

STATS_COLUMN = "looks"
SIDE = 48
_FINE = 4 * SIDE
_ROWS_AT_ONCE = 1024

# A stored format: a change needs another size, by which the older records are then told apart.
IMAGE_STATS = np.dtype(
    [
        ("width", "<u4"),  # 0 where the pixels are unknown
        ("height", "<u4"),
        ("bytes", "<u8"),
        ("digest", "<u8"),  # of the file
        ("darkest", "u1"),  # grey levels, past the last 1% of pixels at each end
        ("brightest", "u1"),
        ("tint", "i1", 2),  # the mean chroma, Cb and Cr
        ("white", "<f4"),  # the share of pixels that are clipped
        ("sharpness", "<f4"),
        ("thumbnail", "u1", (SIDE, SIDE)),  # grey, squeezed to a square
    ]
)


def content_digest(data: bytes) -> int:
    """Hash an image file, together with its box if it is cropped, to an unsigned 64-bit number."""
    return int.from_bytes(hashlib.blake2b(_with_box(data), digest_size=8).digest())


def _with_box(data: bytes) -> bytes:
    return data + repr(data.box).encode() if isinstance(data, Region) else data


def measure(image: Image.Image, size: tuple[int, int], data: bytes) -> bytes:
    """Return an `IMAGE_STATS` record. `image` is RGB, and may have been decoded smaller than the file's `size`."""
    small = image.resize((_FINE, _FINE), Image.Resampling.BICUBIC, reducing_gap=3)
    grey = small.convert("L")
    thumbnail = np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    shares = np.cumsum(grey.histogram()) / _FINE**2
    tint = np.asarray(small.reduce(_FINE).convert("YCbCr"), np.int16)[0, 0, 1:] - 128
    # Fine edges, less what rounding gives. The root of the coarse ones allows for a subject that has few edges.
    sharpness = max(_edges(np.asarray(grey)) - 2, 0.1) / max(_edges(thumbnail), 1) ** 0.5
    of_file = (*size, len(_with_box(data)), content_digest(data))
    levels = np.searchsorted(shares, [0.01, 0.99])
    return np.array((*of_file, *levels, tint, 1 - shares[249], sharpness, thumbnail), IMAGE_STATS).tobytes()


def _edges(grey: Array) -> float:
    """Return the mean of the strongest 1% of the Laplacian."""
    x = grey.astype(np.int16)
    curvature = np.abs(4 * x[1:-1, 1:-1] - x[:-2, 1:-1] - x[2:, 1:-1] - x[1:-1, :-2] - x[1:-1, 2:]).ravel()
    count = len(curvature) // 100
    return float(np.partition(curvature, -count)[-count:].mean())


def unpack_stats(column: pa.Array | pa.ChunkedArray) -> Array:
    """Convert a stored column to `IMAGE_STATS` records. A cell that holds none gives all zeros."""
    packed, size = bytearray(len(column) * IMAGE_STATS.itemsize), IMAGE_STATS.itemsize
    for start in range(0, len(column), _ROWS_AT_ONCE):
        for row, cell in enumerate(column[start : start + _ROWS_AT_ONCE].to_pylist(), start):
            if isinstance(cell, bytes) and len(cell) == size:
                packed[row * size : (row + 1) * size] = cell
    return np.frombuffer(packed, IMAGE_STATS)
