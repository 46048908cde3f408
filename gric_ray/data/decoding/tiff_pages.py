"""Finds the main image of a TIFF that starts with a thumbnail, as camera raw files and some scans do."""

import contextlib
import io
import itertools
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from gric_ray.errors import BadImageError

THUMBNAIL_SIDE = 640  # a preview with a side this long has more pixels than models see
_SEARCHED_PAGES = 64
_RAW_COLOURS = (32803, 34892)  # the PhotometricInterpretation of sensor data: a colour filter array, and linear raw
_NOT_A_PICTURE = 0b1100  # the NewSubfileType bits of masks and depth maps
_JPEG_START_AND_SIZE = (513, 514)  # the tags JPEGInterchangeFormat and JPEGInterchangeFormatLength


def without_thumbnail(data: bytes) -> tuple[bytes, int]:
    """Return a file whose first image is the TIFF's main one, and the EXIF orientation that this image inherits.

    Sensor data is not a picture until it is developed, so a raw file gives its largest preview instead.
    """
    import tifffile

    try:
        file = tifffile.TiffFile(io.BytesIO(data))
        first = file.pages.first
    except Exception:  # the decoder may yet read it, or else says what is wrong
        return data, 1
    with file:
        if not _is_thumbnail(first, file):
            return data, 1
        pages = [page for page in _pages(file) if not page.subfiletype & _NOT_A_PICTURE]
        larger = [page for page in pages if _side(page) >= _side(first) and page.offset != first.offset]
        main = next((page for page in larger if not page.is_reduced), None) or max([first, *larger], key=_side)
        orientation = first.tags.valueof("Orientation", 1)
        if main.photometric in _RAW_COLOURS:
            previews = [page for page in pages if page.photometric not in _RAW_COLOURS]
            main = max(previews, key=_side, default=first)
            side, jpeg = max((_embedded_jpeg(page, data) for page in previews), default=(0, b""))
            if max(side, _side(main)) < THUMBNAIL_SIDE:
                raise BadImageError("this camera raw file has no large preview: convert it to JPEG or TIFF")
            if side >= _side(main):
                return jpeg, orientation
        elif not main.is_subifd:
            orientation = 1
        return _starting_at(main, file, data), 1 if "Orientation" in main.tags else orientation


def _is_thumbnail(first: Any, file: Any) -> bool:
    """Tell whether the first page is marked as reduced, or is small and has a larger page of the same shape."""
    if first.is_reduced or first.is_mask:
        return True
    if not 0 < _side(first) < THUMBNAIL_SIDE or file.is_imagej or file.is_ome:
        return False
    return any(
        _side(page) >= 2 * _side(first)
        and math.isclose(page.imagewidth * first.imagelength, page.imagelength * first.imagewidth, rel_tol=0.02)
        for page in itertools.islice(_pages(file), 1, 2)
    )


def _pages(file: Any) -> Iterator[Any]:
    """Yield the first pages of a file, each followed by its SubIFDs, as far as they are undamaged."""
    with contextlib.suppress(Exception):
        for frame in itertools.islice(file.pages, _SEARCHED_PAGES):
            yield (page := frame.aspage())
            yield from itertools.islice(page.pages or (), _SEARCHED_PAGES)


def _side(page: Any) -> int:
    return int(max(page.imagewidth, page.imagelength))


def _embedded_jpeg(page: Any, data: bytes) -> tuple[int, bytes]:
    """Return the longer side and bytes of the whole JPEG file that a page points to, as NEF and ARW previews do."""
    with contextlib.suppress(KeyError, OSError):
        start, size = (np.ravel(page.tags[code].value)[0] for code in _JPEG_START_AND_SIZE)
        return max(Image.open(io.BytesIO(jpeg := data[start : start + size]), formats=["JPEG"]).size), jpeg
    return 0, b""


def _starting_at(page: Any, file: Any, data: bytes) -> bytes:
    """Point the file's header at `page`, so that Pillow and tifffile both take it for the first."""
    pointer = struct.pack(file.tiff.offsetformat, page.offset)
    return data[: len(pointer)] + pointer + data[2 * len(pointer) :]
