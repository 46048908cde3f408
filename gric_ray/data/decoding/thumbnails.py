"""Shrinks an image file to a small JPEG, for a report, a review or a log."""

import io
from collections.abc import Callable

from PIL import Image

from gric_ray.data.decoding.decode import decode
from gric_ray.data.decoding.levels import Levels, NoWindowError
from gric_ray.settings import Settings

REPORT_SIDE = 144
SAVED_SIDE = 256  # of the thumbnails that a result folder keeps, for when the files are gone

Painter = Callable[[Image.Image], Image.Image]


def thumbnail(data: bytes, side: int, levels: Levels | None, paint: Painter | None = None) -> bytes:
    """Shrink an image file to a JPEG whose longer side is at most `side`."""
    try:
        image = decode(data, side=side, max_pixels=Settings.max_pixels, levels=levels)
    except NoWindowError as error:  # it was encoded elsewhere
        return thumbnail(data, side, (levels or Levels()).with_window(error.args[1], [error.args[2] or (0, 1)]), paint)
    image.thumbnail((side, side))
    image = paint(image) if paint else image
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=70 if side == REPORT_SIDE else 85, optimize=True, comment=b"")
    return jpeg.getvalue()
