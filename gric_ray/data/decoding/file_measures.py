"""Measures how an image was taken and stored, whatever it shows. A verdict's `changes` compares these measures."""

import functools
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from gric_ray.data.decoding.decode import decode, header
from gric_ray.data.decoding.levels import Levels
from gric_ray.data.rows import Array

_SIDE, _COARSE_STEP = 128, 4  # below what models see, so that mild resizing does not count as blur


class FileMeasures(NamedTuple):
    """The measures of one file. Those after `brightness` are ratios, so that exposure does not move them."""

    format: str
    size: float  # the longer side, in pixels
    quality: float  # the JPEG quality, from 1 to 100; NaN for other formats
    brightness: float  # the mean grey level, from 0 to 255
    sharpness: float  # the strength of fine edges over that of coarse ones
    saturation: float  # how far a pixel's channels are apart, over the brightness
    red: float  # the mean of red over that of green, as in a camera's white balance
    blue: float


def measure_file(data: bytes, max_pixels: int, levels: Levels | None) -> FileMeasures:
    """Decode and measure an image file. Raises BadImageError if it cannot be used."""
    image = decode(data, side=_SIDE, max_pixels=max_pixels, levels=levels)
    small = image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC, reducing_gap=3)
    colours, grey, opened = np.asarray(small, np.float32), small.convert("F"), header(data, max_pixels)
    (red, green, blue), brightness = colours.mean(axis=(0, 1), dtype=np.float64) + 1, float(np.asarray(grey).mean())
    name, tables = getattr(opened, "format", "another format"), getattr(opened, "quantization", None)
    return FileMeasures(
        format="JPEG" if name == "MPO" else name,  # MPO is a camera's JPEG with a preview in it
        size=max(image.info["size"]),
        quality=_jpeg_quality(tables[min(tables)]) if tables else np.nan,
        brightness=brightness,
        sharpness=_edges(np.asarray(grey)) / (_edges(np.asarray(grey.reduce(_COARSE_STEP))) + 0.1),
        saturation=float(np.ptp(colours, axis=2).mean()) / (brightness + 1),
        red=float(red / green),
        blue=float(blue / green),
    )


def _edges(grey: Array) -> float:
    """Return the root mean square of the Laplacian."""
    curvature = 4 * grey[1:-1, 1:-1] - grey[:-2, 1:-1] - grey[2:, 1:-1] - grey[1:-1, :-2] - grey[1:-1, 2:]
    return float(np.sqrt(np.mean(curvature**2)))


def _jpeg_quality(table: list[int]) -> int:
    """Return the quality at which libjpeg quantises brightness about as coarsely as this table does."""
    return int(np.abs(_table_sums() - sum(table)).argmin()) + 1


@functools.cache
def _table_sums() -> Array:
    """Sum libjpeg's quantisation table at each quality from 1 to 100."""
    sums = []
    for quality in range(1, 101):
        Image.new("L", (1, 1)).save(jpeg := io.BytesIO(), "JPEG", quality=quality)
        sums.append(sum(Image.open(jpeg).quantization[0]))  # type: ignore[attr-defined]
    return np.array(sums)
