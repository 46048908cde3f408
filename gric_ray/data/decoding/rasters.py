"""Reads the raw values of scientific images: TIFF of any kind, DICOM, NumPy, and PNG with 16-bit colour.

Each reader checks the header against the size limits before it decompresses anything.
"""

import io
import logging
import math
import zlib
from dataclasses import dataclass

import numpy as np
from PIL import Image

from gric_ray.data.decoding.formats import NUMPY_MAGIC, has_codecs, is_dicom
from gric_ray.data.decoding.levels import Raster
from gric_ray.errors import BadImageError
from gric_ray.io.numpy_files import bands_last, header_of

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DEFLATED_DICOM = b"1.2.840.10008.1.2.1.99"
_PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)  # the TIFF compressions that every build of Pillow reads
_CODECS_HINT = "the codecs extra: pip install '.[codecs]'"


@dataclass(frozen=True)
class Limits:
    """The most pixels and decompressed bytes that one image may have."""

    pixels: int
    bytes: int

    def check(self, pixels: int, unpacked: int) -> None:
        if pixels > self.pixels:
            raise BadImageError(f"too many pixels: more than --max-pixels {self.pixels}")
        if unpacked > self.bytes:
            raise BadImageError(f"too many bytes: {unpacked} unpacked is more than --max-bytes {self.bytes}")


def raster_of(data: bytes, limits: Limits) -> tuple[Raster, int] | None:
    """Read an image's raw values and EXIF orientation. Returns None for an ordinary image that Pillow can decode."""
    if is_dicom(data):
        return _read_dicom(data, limits), 1
    if data.startswith(_TIFF_MAGIC):
        return _read_tiff(data, limits)
    if data.startswith(NUMPY_MAGIC):
        shape, _, dtype = header_of(io.BytesIO(data))
        limits.check(0, math.prod(shape) * dtype.itemsize)
        values = bands_last(np.load(io.BytesIO(data), allow_pickle=False))
        limits.check(values.shape[0] * values.shape[1], 0)
        return Raster(_as_real_numbers(values)), 1
    if data[1:4] == b"PNG" and data[24:26] in (b"\x10\2", b"\x10\4", b"\x10\6"):
        return _read_16_bit_png(data, limits), 1
    return None


def _as_real_numbers(values: np.ndarray) -> np.ndarray:
    """Make values real numbers: booleans become 0 and 255, and complex numbers their magnitude."""
    if values.dtype.kind not in "buifc":
        raise BadImageError(f"not an image: its values are of the type {values.dtype}")
    return values * np.uint8(255) if values.dtype == bool else np.abs(values) if values.dtype.kind == "c" else values


def _read_16_bit_png(data: bytes, limits: Limits) -> Raster:
    pixels = int.from_bytes(data[16:20]) * int.from_bytes(data[20:24])
    limits.check(pixels, 8 * pixels)
    if has_codecs():
        import imagecodecs

        values = imagecodecs.png_decode(data)
    else:  # Pillow keeps the upper byte
        values = np.asarray(Image.open(io.BytesIO(data), formats=["PNG"])) * np.uint16(257)
    return Raster(values[:, :, : 1 if data[25] == 4 else 3])


def _read_tiff(data: bytes, limits: Limits) -> tuple[Raster, int] | None:
    """Read a TIFF's first image and its orientation. Returns None if Pillow is to decode it instead."""
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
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
            raise BadImageError(f"this TIFF needs {_CODECS_HINT}") from error
        no_data, values = float(page.nodata) if "GDAL_NODATA" in page.tags else None, _as_real_numbers(values)
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
            values = (page.colormap.T >> 8).astype(np.uint8)[values[:, :, 0]]
        elif page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and no_data is None:
            values = _inverted(values, page.bitspersample)
        return Raster(values, no_data), page.tags.valueof("Orientation", 1)


def _inverted(values: np.ndarray, bits: int) -> np.ndarray:
    """Invert values that are stored with white as their minimum."""
    return np.asarray(
        (2**bits - 1) - values if values.dtype.kind == "u" else ~values if values.dtype.kind == "i" else -values
    )


def _read_dicom(data: bytes, limits: Limits) -> Raster:
    """Read a DICOM file's first frame, in the units of its modality.

    The file's display window is ignored, because it may differ from image to image.
    """
    import pydicom
    from pydicom import pixels

    if _DEFLATED_DICOM in data[:1024]:  # pydicom unpacks such a file whole, header and all
        stream, size, rest = (
            zlib.decompressobj(-zlib.MAX_WBITS),
            0,
            data[144 + int.from_bytes(data[140:144], "little") :],
        )
        while rest:
            limits.check(0, size := size + len(stream.decompress(rest, 1 << 26)))
            rest = stream.unconsumed_tail
    file = pydicom.dcmread(io.BytesIO(data))
    if "Rows" not in file:
        raise BadImageError("not an image: this DICOM file has no pixels")
    limits.check(
        file.Rows * file.Columns, file.Rows * file.Columns * file.SamplesPerPixel * max(file.BitsAllocated // 8, 1)
    )
    if not pixels.get_decoder(file.file_meta.TransferSyntaxUID).is_available:
        raise BadImageError(
            f"this DICOM needs a codec: pip install python-gdcm ({file.file_meta.TransferSyntaxUID.name})"
        )
    stored = values = pixels.pixel_array(file, index=0)
    if file.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, file)
    elif file.PhotometricInterpretation == "MONOCHROME1":
        values = _inverted(values, file.get("BitsStored", 0))
    if values.ndim == 3 or (
        values.dtype == np.uint8 and file.get("RescaleSlope", 1) == 1 and not file.get("RescaleIntercept")
    ):
        return Raster(np.atleast_3d(values))
    values = pixels.apply_modality_lut(values, file).astype(np.float32)
    if isinstance(padding := file.get("PixelPaddingValue"), int):
        values[stored == padding] = np.nan
    return Raster(values[:, :, None], unit=f"DICOM {file.get('Modality', '')}".strip())
