"""Opens an image the way a viewer would show it: upright, in RGB, transparency on white."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from gric_ray.data.decoding import jpeg_ends
from gric_ray.data.decoding.formats import decodable_formats, has_heif_support, is_heif
from gric_ray.data.decoding.levels import Levels, NoWindowError, Raster, Span
from gric_ray.data.decoding.rasters import Limits, raster_of
from gric_ray.errors import BadImageError, first_line
from gric_ray.settings import Settings

# A JPEG decodes at 1/2, 1/4 or 1/8 size while that leaves this many pixels for each one the model sees.
# docs/performance.md measures the effect on embeddings.
REDUCED_JPEG_MARGIN = 3

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the upright image


class Region(bytes):
    """A file's bytes, of whose picture only `box` is meant."""

    box: Box


def decode(
    data: bytes, *, side: int | None, max_pixels: int, max_bytes: int = Settings.max_bytes, levels: Levels | None = None
) -> Image.Image:
    """`side` is the longest side that the caller will resize to; None decodes at full size.

    The image's `info["size"]` is its size in the file.
    """
    box = data.box if isinstance(data, Region) else None
    picture, size, turn = load(data, None if box else side, Limits(max_pixels, max_bytes), levels)
    if isinstance(picture, Raster):
        picture = picture.picture(_span_of(picture, levels), levels.bands if levels and picture.needs_window else ())
    image = to_rgb(picture if turn is None else picture.transpose(turn))
    if box:
        left, top, right, bottom = (round(share * length) for share, length in zip(box, image.size * 2, strict=True))
        left, top = min(left, image.width - 1), min(top, image.height - 1)
        image = image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    image.info["size"] = image.size if box else size
    return image


def load(
    data: bytes, side: int | None, limits: Limits, levels: Levels | None
) -> tuple[Image.Image | Raster, tuple[int, int], Image.Transpose | None]:
    """The contents, their size in the file, and the turn that sets them upright.

    Without `levels`, Pillow takes whatever it can, as it did for the embeddings that record none.
    """
    if data.startswith(b"\xff\xd8"):
        return _by_pillow(data, side, limits.pixels)
    if levels is None:
        with contextlib.suppress(BadImageError):
            return _by_pillow(data, side, limits.pixels)
    with _guarded(data, limits.pixels):
        found = raster_of(data, limits)
    if found:
        return found[0], (found[0].values.shape[1], found[0].values.shape[0]), _UPRIGHT.get(found[1])
    image, size, turn = _by_pillow(data, side, limits.pixels)
    return Raster(np.asarray(image)[:, :, None]) if _is_deep(image) else image, size, turn


def _by_pillow(
    data: bytes, side: int | None, max_pixels: int
) -> tuple[Image.Image, tuple[int, int], Image.Transpose | None]:
    with _opened(data, max_pixels) as image:
        size = image.size
        if side:
            image.draft(None, (REDUCED_JPEG_MARGIN * side,) * 2)
        try:
            image.load()
        except OSError as error:
            if not (image.format in ("JPEG", "MPO") and "truncated" in str(error) and jpeg_ends.is_whole(data)):
                raise
            return _by_pillow(data + jpeg_ends.END, side, max_pixels)
        return image, size, _turn(image)


def _span_of(raster: Raster, levels: Levels | None) -> Span:
    if not raster.needs_window:
        return 0, 255
    if levels is None:
        return (0, 255) if raster.values.dtype == np.uint8 else raster.nominal_span()
    if raster.kind not in levels.spans:
        raise NoWindowError(f"no window is known for images of {raster.kind}", raster.kind, raster.span(levels.bands))
    return levels.spans[raster.kind]


def _is_deep(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;")


def is_plain_jpeg(data: bytes, *, max_pixels: int) -> bool:
    """Whole, upright, in colour and of modest size: one that a GPU decodes as Pillow would."""
    if isinstance(data, Region) or not data.startswith(b"\xff\xd8"):
        return False
    with _opened(data, max_pixels) as image:
        modest = min(image.size) >= 16 and max(image.size) <= 2048
        return (
            (image.format, image.mode) == ("JPEG", "RGB")
            and modest
            and data[-2:] == b"\xff\xd9"
            and _turn(image) is None
        )


@contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    with _guarded(data, max_pixels):
        image = Image.open(io.BytesIO(data), formats=decodable_formats())
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def _guarded(data: bytes, max_pixels: int) -> Iterator[None]:
    if not data:
        raise BadImageError("the file is empty")
    # Pillow's own limits are lower than real cameras and editors go, and global: ours replace them for this image only.
    pillow_limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = max_pixels, PngImagePlugin.MAX_TEXT_MEMORY
    try:
        with warnings.catch_warnings(action="ignore"):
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
    finally:
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = pillow_limits


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Not ImageOps.exif_transpose, which writes the metadata back and so fails on damage in any other tag."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:  # broken metadata does not spoil the pixels
        return None


def to_rgb(image: Image.Image) -> Image.Image:
    if _is_deep(image):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's conversion clips at 255. 32-bit files state no white level, so it is the usual one that fits."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    top = float(values.max())
    levels = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((level for level in levels if top <= level), top)
    return Image.fromarray(np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8))
