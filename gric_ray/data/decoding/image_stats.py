"""What an audit needs to know of an image's pixels. It is measured while decoding, and stored with the embedding."""

import hashlib

import numpy as np
import pyarrow as pa
from PIL import Image

from gric_ray.data.rows import Array

STATS_COLUMN = "looks"
SIDE = 48
_FINE = 4 * SIDE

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


def measure(image: Image.Image, size: tuple[int, int], data: bytes) -> bytes:
    """`image` is RGB, and may have been decoded smaller than the file's `size`."""
    small = image.resize((_FINE, _FINE), Image.Resampling.BICUBIC, reducing_gap=3)
    grey = small.convert("L")
    thumbnail = np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    shares = np.cumsum(grey.histogram()) / _FINE**2
    tint = np.asarray(small.reduce(_FINE).convert("YCbCr"), np.int16)[0, 0, 1:] - 128
    # Fine edges, less what rounding gives. The root of the coarse ones allows for a subject that has few edges.
    sharpness = max(_edges(np.asarray(grey)) - 2, 0.1) / max(_edges(thumbnail), 1) ** 0.5
    digest = int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
    levels = np.searchsorted(shares, [0.01, 0.99])
    return np.array(
        (*size, len(data), digest, *levels, tint, 1 - shares[249], sharpness, thumbnail), IMAGE_STATS
    ).tobytes()


def _edges(grey: Array) -> float:
    """The mean of the strongest 1% of the Laplacian."""
    x = grey.astype(np.int16)
    curvature = np.abs(4 * x[1:-1, 1:-1] - x[:-2, 1:-1] - x[2:, 1:-1] - x[1:-1, :-2] - x[1:-1, 2:]).ravel()
    count = len(curvature) // 100
    return float(np.partition(curvature, -count)[-count:].mean())


def unpack_stats(column: pa.Array | pa.ChunkedArray) -> Array:
    """Records of `IMAGE_STATS`; all zeros for a cell that holds none."""
    unknown = bytes(IMAGE_STATS.itemsize)
    cells = (cell if isinstance(cell, bytes) and len(cell) == len(unknown) else unknown for cell in column.to_pylist())
    return np.frombuffer(b"".join(cells), IMAGE_STATS)
