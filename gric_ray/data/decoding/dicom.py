"""Reads the first frame of a DICOM file, in the units of its modality."""

import io
import logging
import zlib
from typing import Any

import numpy as np

from gric_ray.data.decoding import dicom_codecs
from gric_ray.data.decoding.formats import CODECS_HINT, has_codecs
from gric_ray.data.decoding.levels import Raster
from gric_ray.data.decoding.limits import Limits
from gric_ray.data.decoding.pixel_values import inverted
from gric_ray.errors import BadImageError

_DEFLATED_SYNTAX = b"1.2.840.10008.1.2.1.99"


def read_dicom(data: bytes, limits: Limits) -> Raster:
    """Read a DICOM file's first frame. Its display window is ignored, because it may differ from image to image."""
    import pydicom
    from pydicom import pixels

    logging.getLogger("pydicom").setLevel(logging.CRITICAL)  # it logs a traceback for each plugin that declines a frame
    header_end = 144 + int.from_bytes(data[140:144], "little")
    if _DEFLATED_SYNTAX in data[: max(header_end, 1024)]:
        _check_deflated_size(data[header_end:], limits)
    file = pydicom.dcmread(io.BytesIO(data))
    if "Rows" not in file:
        raise BadImageError("not an image: this DICOM file has no pixels")
    limits.check(
        file.Rows * file.Columns, file.Rows * file.Columns * file.SamplesPerPixel * max(file.BitsAllocated // 8, 1)
    )
    stored = values = _first_frame(file)
    if file.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, file)
    elif file.PhotometricInterpretation == "MONOCHROME1":
        values = inverted(values, file.get("BitsStored", 0))
    if values.ndim == 3:
        return Raster(values)
    slope, intercept = _rescale(file)
    if file.get("ModalityLUTSequence"):
        values = pixels.apply_modality_lut(values, file).astype(np.float32)
    elif values.dtype == np.uint8 and (slope, intercept) == (1, 0):
        return Raster(values[:, :, None])
    else:
        values = (values.astype(np.float64) * slope + intercept).astype(np.float32)
    if isinstance(padding := file.get("PixelPaddingValue"), int):
        values[stored == padding] = np.nan
    return Raster(values[:, :, None], unit=f"DICOM {file.get('Modality', '')}".strip())


def _check_deflated_size(rest: bytes, limits: Limits) -> None:
    """Measure a deflated file piece by piece, since pydicom unpacks it whole, header and all."""
    stream, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while rest and not stream.eof:  # a padding byte after the end is never consumed
        limits.check(0, size := size + len(stream.decompress(rest, 1 << 26)))
        rest = stream.unconsumed_tail


def _first_frame(file: Any) -> np.ndarray:
    """Decompress the first frame. The error says whether a codec is missing or the frame is damaged."""
    from pydicom import pixels

    syntax = file.file_meta.TransferSyntaxUID
    try:
        decoder = pixels.get_decoder(syntax)
    except NotImplementedError as error:
        raise BadImageError(f"unsupported DICOM compression: {syntax.name}") from error
    dicom_codecs.register(decoder)
    try:
        return pixels.pixel_array(file, index=0)
    except RuntimeError as error:  # every plugin failed, and each has a line of the message
        if not has_codecs() and (not decoder.is_available or _is_too_deep_for_pillow(file)):
            raise BadImageError(f"this DICOM needs {CODECS_HINT} ({syntax.name})") from error
        raise ValueError(str(error).splitlines()[-1].split(": ", 1)[-1]) from error


def _is_too_deep_for_pillow(file: Any) -> bool:
    """Tell whether a file is 12-bit JPEG or deep colour JPEG 2000, whose compressions Pillow reads only in part."""
    from pydicom import uid

    syntax = file.file_meta.TransferSyntaxUID
    is_colour_jpeg_2000 = syntax in uid.JPEG2000TransferSyntaxes and file.SamplesPerPixel > 1
    return bool(file.BitsStored > 8 and (syntax == uid.JPEGExtended12Bit or is_colour_jpeg_2000))


def _rescale(file: Any) -> tuple[float, float]:
    """Return the first frame's slope and intercept. A value that is missing or empty changes nothing.

    Enhanced (multi-frame) files keep them in functional groups, either for each frame or shared by all.
    """
    groups = [*file.get("PerFrameFunctionalGroupsSequence", [])[:1], *file.get("SharedFunctionalGroupsSequence", [])]
    holder = next((item for group in groups for item in group.get("PixelValueTransformationSequence", [])), file)
    slope, intercept = (str(holder.get(name) or "").strip() for name in ("RescaleSlope", "RescaleIntercept"))
    return float(slope or 1), float(intercept or 0)
