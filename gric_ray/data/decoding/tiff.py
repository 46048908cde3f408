"""Reads the raw values of a TIFF that Pillow would read wrongly or not at all."""

import io
import logging
import math
from typing import Any

import numpy as np
from PIL import Image

from gric_ray.data.decoding.formats import CODECS_HINT, has_codecs
from gric_ray.data.decoding.levels import Raster
from gric_ray.data.decoding.limits import Limits
from gric_ray.data.decoding.pixel_values import as_real_numbers, inverted
from gric_ray.errors import BadImageError

_PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)  # the TIFF compressions that every build of Pillow reads
_COLOUR_MODES = {5: "CMYK", 6: "YCbCr", 8: "LAB"}  # Pillow's mode for each PhotometricInterpretation that is not RGB
_UNSUPPORTED_COLOURS = {9: "ICC Lab", 10: "ITU Lab"}
_UNASSOCIATED_ALPHA = 2

logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def read_tiff(data: bytes, limits: Limits) -> tuple[Raster, int] | None:
    """Read a TIFF's first image and its orientation. Returns None if Pillow is to decode it instead."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        # ImageJ and OME keep each channel on a page of its own.
        series = (
            file.series[0] if page.samplesperpixel == 1 and (file.is_imagej or file.is_ome or file.is_shaped) else None
        )
        channels = series.sizes.get("channel", 1) if series else 1
        has_alpha = page.samplesperpixel == 2 and page.extrasamples[:1] in ((1,), (2,))
        is_grey = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.MINISWHITE)
        is_8_bit = page.bitspersample <= 8 and page.sampleformat == 1 and channels == 1
        has_plain_colours = page.samplesperpixel == 1 or has_alpha if is_grey else page.extrasamples in ((), (1,), (2,))
        mode = _colour_mode(page)
        has_plain_colours = has_plain_colours and not (mode and page.extrasamples)
        if is_8_bit and has_plain_colours and page.compression in _PILLOW_COMPRESSIONS:
            return None
        limits.check(page.imagelength * page.imagewidth, channels * page.nbytes)
        limits.check(0, math.prod(page.chunks) * page.bitspersample // 8)
        try:
            if series and channels > 1:
                step = math.prod(series.shape[series.axes.index("C") + 1 : -2])
                values = np.dstack([file.asarray(key=n * step, series=0, maxworkers=1) for n in range(channels)])
            else:
                planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, height, width, samples)
                values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
        except (ValueError, KeyError, ImportError, NotImplementedError) as error:
            if has_codecs() or "imagecodecs" not in str(error):
                raise
            if page.samplesperpixel == channels == 1:
                return None
            raise BadImageError(f"this TIFF needs {CODECS_HINT}") from error
        no_data, values = float(page.nodata) if "GDAL_NODATA" in page.tags else None, as_real_numbers(values)
        if mode:
            values, no_data = _to_rgb(values, mode, page), None
        elif page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
            values = (page.colormap.T >> 8).astype(np.uint8)[values[:, :, 0]]
        elif page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and no_data is None:
            values = inverted(values, page.bitspersample)
        return Raster(values, no_data), page.tags.valueof("Orientation", 1)


def _colour_mode(page: Any) -> str | None:
    """Return the Pillow mode of a page whose decoded samples are colours other than RGB, or else None."""
    import tifffile

    if page.photometric in _UNSUPPORTED_COLOURS:
        raise BadImageError(f"unsupported TIFF: its colours are {_UNSUPPORTED_COLOURS[page.photometric]}")
    mode, colours = _COLOUR_MODES.get(page.photometric), page.samplesperpixel - len(page.extrasamples)
    if mode == "CMYK":  # another InkSet has inks of its own, which are treated as bands
        return mode if colours == 4 and page.tags.valueof("InkSet", 1) == 1 else None
    if mode == "YCbCr" and page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:  # the codec has converted them
        return None
    return mode if colours == 3 else None


def _to_rgb(values: np.ndarray, mode: str, page: Any) -> np.ndarray:
    """Convert CMYK, YCbCr or Lab samples to 8-bit RGB. They fill their type's range, and so need no window."""
    if values.dtype.kind == "f":
        if mode != "CMYK":
            raise BadImageError(f"unsupported TIFF: its colours are {mode} in floating point")
        values = np.rint(np.nan_to_num(values).clip(0, 1) * 255)
    elif page.bitspersample >= 8:
        values = values >> (page.bitspersample - 8)
    else:
        values = values * (255 / (2**page.bitspersample - 1))
    colours = values[:, :, : Image.getmodebands(mode)].astype(np.uint8)
    if mode == "CMYK" and page.extrasamples[:1] == (_UNASSOCIATED_ALPHA,):  # less ink shows the white ground
        colours = (colours * (values[:, :, 4:5] / np.float32(255))).astype(np.uint8)
    return np.asarray(Image.frombytes(mode, colours.shape[1::-1], colours.tobytes()).convert("RGB"))
