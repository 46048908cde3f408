"""Thumbnails, read again from wherever the images lie."""

import base64
import contextlib
import io
from collections.abc import Callable, Collection, Mapping

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from gric_ray.data.decoding.decode import decode
from gric_ray.data.decoding.levels import Levels, NoWindowError
from gric_ray.data.sources.columns import PATH
from gric_ray.data.sources.kinds import EMBEDDINGS
from gric_ray.errors import BadImageError, GricRayError
from gric_ray.io import tables
from gric_ray.results.folder import Record
from gric_ray.results.images import Images
from gric_ray.settings import Settings

SIDE = 144

Painter = Callable[[Image.Image], Image.Image]


def paths_of(folder: str, record: Record, ids: Collection[str]) -> dict[str, str | None]:
    """Each id with the `path` of its row in a folder of scores or findings, where the embeddings came with one."""
    paths: dict[str, str | None] = dict.fromkeys(ids)
    for table in tables.read_parts(folder, ["id", PATH]) if record["kind"] == EMBEDDINGS else ():
        if PATH not in table.column_names:
            break
        table = table.filter(pc.is_in(table["id"], pa.array(paths, pa.string())))
        paths |= zip(table["id"].to_pylist(), table[PATH].to_pylist(), strict=True)
    return paths


def thumbnails(
    images: Images, paths: Mapping[str, str | None], painters: Mapping[str, Painter] | None = None
) -> dict[str, str]:
    """JPEG data URLs by id. An image that has gone is left out."""
    found: dict[str, str] = {}
    with contextlib.suppress(GricRayError, OSError):
        for item, data in images.read(images.locate(paths).values()):
            with contextlib.suppress(BadImageError):
                if isinstance(data, bytes):
                    jpeg = thumbnail(data, SIDE, images.levels, (painters or {}).get(item.id))
                    found[item.id] = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
    return found


def thumbnail(data: bytes, side: int, levels: Levels | None, paint: Painter | None = None) -> bytes:
    try:
        image = decode(data, side=side, max_pixels=Settings.max_pixels, levels=levels)
    except NoWindowError as met:  # it was encoded elsewhere
        return thumbnail(data, side, Levels().with_window(met.args[1], [met.args[2] or (0, 1)]), paint)
    image.thumbnail((side, side))
    image = paint(image) if paint else image
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=70 if side == SIDE else 85, optimize=True, comment=b"")
    return jpeg.getvalue()
