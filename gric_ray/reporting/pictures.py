"""Thumbnails, read again from wherever the images lie."""

import base64
import contextlib
import io
from collections.abc import Callable, Collection, Mapping

from PIL import Image

from gric_ray.decoding.decode import decode
from gric_ray.errors import BadImageError, GricRayError
from gric_ray.settings import Settings
from gric_ray.sources.base import to_items
from gric_ray.sources.kinds import SOURCES
from gric_ray.storage.output import Output

SIDE = 144

Painter = Callable[[Image.Image], Image.Image]


def thumbnails(
    output: Output, name: str, kind: str, ids: Collection[str], painters: Mapping[str, Painter] | None = None
) -> dict[str, str]:
    """JPEG data URLs by id. A set of embeddings has none, and an image that has gone is left out."""
    found: dict[str, str] = {}
    if kind not in SOURCES or not ids:
        return found
    with contextlib.suppress(GricRayError, OSError):
        for listing in output.listings(name).search(ids):
            items = to_items(listing)
            for item, data in zip(items, SOURCES[kind].read(items), strict=True):
                with contextlib.suppress(BadImageError):
                    if isinstance(data, bytes):
                        found[item.id] = _thumbnail(data, (painters or {}).get(item.id))
    return found


def _thumbnail(data: bytes, paint: Painter | None) -> str:
    image = decode(data, side=SIDE, max_pixels=Settings.max_pixels)
    image.thumbnail((SIDE, SIDE))
    image = paint(image) if paint else image
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=70, optimize=True, comment=b"")
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
