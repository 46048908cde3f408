"""Opens an image the way a viewer would show it: upright, in RGB, transparency on white."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from gric_ray.decoding.formats import decodable_formats, has_heif_support, is_heif
from gric_ray.errors import BadImageError, first_line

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


def decode(data: bytes, *, side: int | None, max_pixels: int) -> Image.Image:
    """`side` is the longest side that the caller will resize to; None decodes at full size."""
    with _opened(data, max_pixels) as image:
        if side:
            image.draft(None, (REDUCED_JPEG_MARGIN * side,) * 2)
        image.load()
        turn = _turn(image)
        return to_rgb(image if turn is None else image.transpose(turn))


def stored_size(data: bytes, *, max_pixels: int) -> tuple[int, int]:
    with _opened(data, max_pixels) as image:
        return image.size


def is_plain_jpeg(data: bytes, *, max_pixels: int) -> bool:
    """Whole, upright, in colour and of modest size: one that a GPU decodes as Pillow would."""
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
    if not data:
        raise BadImageError("the file is empty")
    # Pillow's own limit is lower than real cameras go, and global: ours replaces it for this image only.
    pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, max_pixels
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=decodable_formats())
            if image.width * image.height > max_pixels:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise BadImageError(f"too many pixels: more than --max-pixels {max_pixels}") from error
    except UnidentifiedImageError as error:
        if is_heif(data) and not has_heif_support():
            raise BadImageError("HEIC needs the heic extra: pip install '.[heic]'") from error
        raise BadImageError(f"not an image in a known format: it starts with {data[:12]!r}") from error
    except MemoryError:
        raise
    except Exception as error:  # codecs raise almost anything on damaged input
        if "out of memory" in str(error).lower():  # how Pillow reports a codec's failed allocation
            raise MemoryError(first_line(error)) from error
        raise BadImageError(f"damaged image: {first_line(error)}") from error
    finally:
        Image.MAX_IMAGE_PIXELS = pillow_limit


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Not ImageOps.exif_transpose, which writes the metadata back and so fails on damage in any other tag."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:  # broken metadata does not spoil the pixels
        return None


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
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
