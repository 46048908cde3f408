"""Opens an image the way a viewer would show it: upright, in RGB, with transparency on a plain ground."""

import contextlib
import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from gric_ray.data.decoding import jpeg_ends
from gric_ray.data.decoding.deep_jpeg import is_deep_jpeg
from gric_ray.data.decoding.formats import TIFF_MAGIC, decodable_formats, has_heif_support, is_dicom, is_heif
from gric_ray.data.decoding.levels import Levels, NoWindowError, Raster, Span
from gric_ray.data.decoding.limits import Limits
from gric_ray.data.decoding.pillow_limits import pillow_limits
from gric_ray.data.decoding.rasters import raster_of
from gric_ray.data.decoding.tiff_pages import without_thumbnail
from gric_ray.errors import BadImageError, first_line
from gric_ray.settings import Settings

# A JPEG decodes at 1/2, 1/4 or 1/8 size while that leaves this many pixels for each one the model sees.
# docs/performance.md measures the effect on embeddings.
REDUCED_JPEG_MARGIN = 3
_NEARLY_WHITE = 224

EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


Box = tuple[float, float, float, float]  # left, top, right and bottom, as fractions of the upright image


class Region(bytes):
    """The bytes of an image file, with the `box` that is to be cropped from it."""

    box: Box


def decode(
    data: bytes, *, side: int | None, max_pixels: int, max_bytes: int = Settings.max_bytes, levels: Levels | None = None
) -> Image.Image:
    """Decode an image file to an upright RGB image, whose `info["size"]` is its size in the file.

    `side` is the longest side that the caller will resize to, which lets a JPEG decode at a reduced size. None decodes
    at full size. `levels` says how images of high bit depth are mapped to 8 bits.
    """
    box = data.box if isinstance(data, Region) else None
    picture, size, orientation = load(data, None if box else side, Limits(max_pixels, max_bytes), levels)
    image = as_shown(picture, orientation, levels)
    if box:
        left, top, right, bottom = (
            round(fraction * length) for fraction, length in zip(box, image.size * 2, strict=True)
        )
        left, top = min(left, image.width - 1), min(top, image.height - 1)
        image = image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    image.info["size"] = image.size if box else size
    return image


def as_shown(picture: Image.Image | Raster, orientation: Image.Transpose | None, levels: Levels | None) -> Image.Image:
    """Turn what `load` gives into an upright RGB image."""
    if isinstance(picture, Raster):
        picture = picture.to_image(_window_of(picture, levels), levels.bands if levels and picture.needs_window else ())
    return to_rgb(picture if orientation is None else picture.transpose(orientation))


def load(
    data: bytes, side: int | None, limits: Limits, levels: Levels | None
) -> tuple[Image.Image | Raster, tuple[int, int], Image.Transpose | None]:
    """Decode a file to a Pillow image or raw values. Also returns its size, and the transpose that sets it upright.

    Without `levels`, Pillow decodes whatever it can, to match stored embeddings that record no levels.
    """
    inherited = 1
    if data.startswith(TIFF_MAGIC) and not is_dicom(data):
        with _decoding_guard(data, limits.pixels):
            data, inherited = without_thumbnail(data)
    picture, size, orientation = _load_first_image(data, side, limits, levels)
    return picture, size, EXIF_TRANSPOSES.get(inherited) if orientation is None else orientation


def _load_first_image(
    data: bytes, side: int | None, limits: Limits, levels: Levels | None
) -> tuple[Image.Image | Raster, tuple[int, int], Image.Transpose | None]:
    if data.startswith(b"\xff\xd8") and not is_deep_jpeg(data):
        return _load_with_pillow(data, side, limits.pixels)
    if levels is None:
        with contextlib.suppress(BadImageError):
            return _load_with_pillow(data, side, limits.pixels)
    with _decoding_guard(data, limits.pixels):
        found = raster_of(data, limits)
    if found:
        return found[0], (found[0].values.shape[1], found[0].values.shape[0]), EXIF_TRANSPOSES.get(found[1])
    image, size, orientation = _load_with_pillow(data, side, limits.pixels)
    return raster_if_deep(image), size, orientation


def raster_if_deep(image: Image.Image) -> Image.Image | Raster:
    """Return the raw values of an image of high bit depth, which need a window, and any other image as it is."""
    return Raster(np.asarray(image)[:, :, None]) if _is_high_bit_depth(image) else image


def _load_with_pillow(
    data: bytes, side: int | None, max_pixels: int
) -> tuple[Image.Image, tuple[int, int], Image.Transpose | None]:
    """Decode with Pillow, also accepting a complete JPEG that lacks only its end marker."""
    with _opened(data, max_pixels) as image:
        size = image.size
        if side:
            image.draft(None, (REDUCED_JPEG_MARGIN * side,) * 2)
        try:
            image.load()
        except OSError as error:
            if not (image.format in ("JPEG", "MPO") and "truncated" in str(error) and jpeg_ends.is_complete(data)):
                raise
            return _load_with_pillow(data + jpeg_ends.END, side, max_pixels)
        return image, size, exif_transpose(image)


def _window_of(raster: Raster, levels: Levels | None) -> Span:
    """Choose the values of a raster that become black and white."""
    if not raster.needs_window:
        return 0, 255
    if levels is None:
        return (0, 255) if raster.values.dtype == np.uint8 else raster.nominal_span()
    if raster.kind not in levels.spans:
        raise NoWindowError(f"no window is known for images of {raster.kind}", raster.kind, raster.span(levels.bands))
    return levels.spans[raster.kind]


def _is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;")


def is_plain_jpeg(data: bytes, *, max_pixels: int) -> bool:
    """Tell whether a GPU would decode this file as Pillow does: a complete, upright RGB JPEG of modest size."""
    if isinstance(data, Region) or not data.startswith(b"\xff\xd8") or is_deep_jpeg(data):
        return False
    with _opened(data, max_pixels) as image:
        modest = min(image.size) >= 16 and max(image.size) <= 2048
        return (
            (image.format, image.mode) == ("JPEG", "RGB")
            and modest
            and data[-2:] == b"\xff\xd9"
            and exif_transpose(image) is None
        )


def header(data: bytes, max_pixels: int) -> Image.Image | None:
    """Open an image without decoding its pixels. Returns None for a format that Pillow does not know."""
    with contextlib.suppress(BadImageError), _opened(data, max_pixels) as image:
        return image
    return None


@contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    """Open an image's header with Pillow, refusing one that has too many pixels."""
    with _decoding_guard(data, max_pixels):
        image = Image.open(io.BytesIO(data), formats=decodable_formats())
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def _decoding_guard(data: bytes, max_pixels: int) -> Iterator[None]:
    """Apply our size limits to Pillow within the block, and turn its errors into `BadImageError`."""
    if not data:
        raise BadImageError("the file is empty")
    try:
        with pillow_limits(max_pixels):
            yield
    except Image.DecompressionBombError as error:
        raise BadImageError(f"too many pixels: more than --max-pixels {max_pixels}") from error
    except UnidentifiedImageError as error:
        if is_heif(data) and not has_heif_support():
            raise BadImageError("HEIC needs the heic extra: pip install '.[heic]'") from error
        raise BadImageError(f"not an image in a known format: it starts with {data[:12]!r}") from error
    except (MemoryError, BadImageError):
        raise
    except Exception as error:  # codecs raise almost anything on damaged input
        if "out of memory" in str(error).lower():  # how Pillow reports a codec's failed allocation
            raise MemoryError(first_line(error)) from error
        raise BadImageError(f"damaged image: {first_line(error)}") from error


def exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the transpose that the EXIF orientation asks for.

    ImageOps.exif_transpose is not used: it writes the metadata back, and so fails if any other tag is damaged.
    """
    try:
        return EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:  # broken metadata does not spoil the pixels
        return None


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert an image of any mode to 8-bit RGB, with transparency on white, or on black if white would hide it all."""
    if _is_high_bit_depth(image):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        return _on_a_ground(image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_a_ground(image: Image.Image) -> Image.Image:
    def on(colour: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")

    on_white = on("white")
    is_hidden = np.min(on_white.getextrema()) >= _NEARLY_WHITE and image.getbbox()  # the box of what is not transparent
    return on("black") if is_hidden else on_white


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a 16-bit or 32-bit greyscale image to 8 bits. Pillow's own conversion would clip at 255.

    32-bit files state no white level, so the smallest usual one that covers the values is taken.
    """
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    top = float(values.max())
    levels = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((level for level in levels if top <= level), top)
    return Image.fromarray(np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8))
