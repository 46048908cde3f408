"""Makes thumbnails of a result's images, from their files or else from the copies that a job saved."""

import base64
import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.decoding.thumbnails import REPORT_SIDE, SAVED_SIDE, Painter, thumbnail
from gric_ray.data.sources.base import Item
from gric_ray.data.sources.columns import PATH
from gric_ray.errors import BadImageError, GricRayError
from gric_ray.io import files, tables
from gric_ray.results.folder import ResultSet
from gric_ray.results.images import ImageSet

SAVED_PICTURES = 200


def paths_of(result: ResultSet, ids: Collection[str]) -> dict[str, str | None]:
    """Return each id with the `path` of its row, which a user's own embeddings may have come with."""
    paths: dict[str, str | None] = dict.fromkeys(ids)
    for table in () if result.images.listings else result.tables(["id", PATH]):
        if PATH not in table.column_names:
            break
        table = table.filter(pc.is_in(table["id"], pa.array(paths, pa.string())))
        paths |= zip(table["id"].to_pylist(), table[PATH].to_pylist(), strict=True)
    return paths


def thumbnails(
    result: ResultSet, ids: Collection[str], painters: Mapping[str, Painter] | None = None
) -> dict[str, str]:
    """Return JPEG data URLs by id, for the report. An image that has no picture is left out."""
    images, items = result.images, dict[str, Item]()
    with contextlib.suppress(GricRayError, OSError):
        items = images.locate(paths_of(result, ids))
    jpegs = pictures_of(images, {id_: items.get(id_) for id_ in ids}, REPORT_SIDE, painters)
    return {id_: "data:image/jpeg;base64," + base64.b64encode(jpeg).decode() for id_, jpeg in jpegs}


def pictures_of(
    images: ImageSet, items: Mapping[str, Item | None], side: int, painters: Mapping[str, Painter] | None = None
) -> Iterator[tuple[str, bytes]]:
    """Yield a JPEG of each of these ids that has a picture. Never that of another file which has taken its name."""
    for id_, data in _contents(images, items):
        with contextlib.suppress(BadImageError):
            yield id_, thumbnail(data, side, images.levels, (painters or {}).get(id_))


def pictures_to_save(result: ResultSet) -> pa.Table | None:
    """Return the `id` and a small `jpeg` of a scored set's most outlying images, unless they are saved already."""
    if tables.parts(result.images.thumbnails):
        return None
    worst: list[pa.Table] = []
    for table in result.tables(["id", "ood_score"]):
        worst = [pa.concat_tables([*worst, table]).sort_by([("ood_score", "descending")])[:SAVED_PICTURES]]
    items = result.images.locate(paths_of(result, worst[0]["id"].to_pylist()))
    jpegs = dict(pictures_of(result.images, items, SAVED_SIDE))
    return pa.table({"id": list(jpegs), "jpeg": list(jpegs.values())}) if jpegs else None


def _contents(images: ImageSet, items: Mapping[str, Item | None]) -> Iterator[tuple[str, bytes]]:
    """Yield each image's file, or its saved thumbnail where the file is gone or changed."""
    waiting = dict(items)
    # A path that came with embeddings cannot be checked, and a later day may have reused it.
    for reads_files in (True, False) if images.listings or images.is_current else (False, True):
        with contextlib.suppress(GricRayError, OSError):
            read = ((item.id, data) for item, data in images.read(list(filter(None, waiting.values()))))
            for id_, data in read if reads_files else _saved(images, list(waiting)):
                if isinstance(data, bytes):
                    del waiting[id_]
                    yield id_, data


def _saved(images: ImageSet, ids: list[str]) -> Iterator[tuple[str, bytes]]:
    """Yield the saved thumbnails of these images. A service saves many files of them, so ids are read first."""
    wanted = pa.array(ids, pa.string())

    def read(part: tuple[str, int]) -> list[tuple[str, bytes]]:
        stored = tables.read_unless_damaged(*part, ["id"])
        if stored is None or not pc.any(is_wanted := pc.is_in(stored["id"], wanted)).as_py():
            return []
        rows = tables.read_table(part[0]).filter(is_wanted)
        return list(zip(rows["id"].to_pylist(), rows["jpeg"].to_pylist(), strict=True))

    parts = tables.parts(images.thumbnails) if ids else {}
    return itertools.chain.from_iterable(files.map_requests(images.thumbnails, read, parts.items()))
