"""Reads what a split needs to know of each image: whether it is kept, and its label, scene, group and digest."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.boxes.findings import ADD, REMOVE
from gric_ray.data.embeddings.columns import label_strings
from gric_ray.data.embeddings.stored import DIGEST_COLUMN, partitions_of
from gric_ray.data.rows import FOLDER, hash_ids
from gric_ray.data.sources.columns import Columns
from gric_ray.errors import InputError
from gric_ray.io import tables
from gric_ray.results.boxes.suspects import box_files
from gric_ray.results.embeddings import embeddings_of
from gric_ray.results.export.selection import Selection
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.results.scenes import SCENE, scenes_of
from gric_ray.results.splitting.recipe import Recipe

_TEXT = pa.string()
# `piece` numbers the files of results, and `value` is that of --group-by. `draw` is the image's seeded random number.
IMAGES = pa.schema(
    dict.fromkeys(["set_name", "source_key", "date", "id", "label", "scene", "value"], _TEXT)
    | {"piece": pa.int32(), "is_kept": pa.bool_(), "draw": pa.uint64()}
)
DETAILS = pa.schema({"set_name": _TEXT, "id": _TEXT, "digest": pa.uint64(), "value": _TEXT})
OBJECTS = pa.schema({"set_name": _TEXT, "id": _TEXT, "label": _TEXT, "size": pa.int64()})


def images_of(selection: Selection, recipe: Recipe) -> Iterator[pa.Table]:
    """Yield a row of `IMAGES` for every image of every set, since one that is left out may link two that are kept."""
    chosen, piece = {result.name for result in selection.sets}, 0
    for result in selection.folder.results[selection.part].values():
        column, selected = _kept_column(result, recipe.group_by), selection.rows(result)
        for every in scenes_of(result, filter(None, [column])):
            ids, piece = every["id"], piece + 1
            kept = next(selected) if result.name in chosen else selection.schema.empty_table()
            places, values = pc.index_in(ids, kept["id"].combine_chunks()), pa.nulls(len(ids), _TEXT)
            if column:
                values = label_strings(every[column])
            elif _is_by_folder(recipe.group_by):
                values = pa.array((id_.rpartition("/")[0] or None for id_ in ids.to_pylist()), _TEXT)
            shared = (result.name, result.images.set_version.source_key, result.record.date)
            draws = hash_ids(f"{recipe.seed} {id_}" for id_ in ids.to_pylist())
            own = (ids, kept["label"].take(places), every[SCENE], values, [piece] * len(ids), places.is_valid(), draws)
            yield pa.table([*(pa.repeat(pa.scalar(text, _TEXT), len(ids)) for text in shared), *own], schema=IMAGES)


def objects_of(selection: Selection) -> Iterator[pa.Table]:
    """Yield rows of `OBJECTS`: how many boxes of each class an image has, once the decisions are carried out."""
    for result in selection.sets:
        decisions = selection.box_decisions[result.name]
        for url in box_files(selection.folder, result):
            counts = Counter[tuple[str, str]]()
            given = (row for row in tables.read_table(url, ["id", "box", "label", "box_key"]).to_pylist() if row["box"])
            for row in given:
                one = decisions.get(row["id"], {}).get(row["box_key"])
                if not (one and one.decision == REMOVE):
                    counts[row["id"], (one and one.label) or row["label"]] += 1
            yield _objects(result.name, counts)
        added = (
            (id_, one.label or "") for id_, some in decisions.items() for one in some.values() if one.decision == ADD
        )
        yield _objects(result.name, Counter(added))


def _objects(name: str, counts: Counter[tuple[str, str]]) -> pa.Table:
    rows = [{"set_name": name, "id": id_, "label": label, "size": n} for (id_, label), n in counts.items() if label]
    return pa.Table.from_pylist(rows, OBJECTS)


def details_of(folder: ResultFolder, result: ResultSet, group_by: str | None) -> Iterator[pa.Table]:
    """Yield rows of `DETAILS`: the digests stored with the embeddings, and a column that only the source has."""
    images = result.images
    names = () if group_by is None or _is_by_folder(group_by) or _kept_column(result, group_by) else (group_by,)
    if not (names or images.listings):
        return
    try:
        embeddings = embeddings_of(folder, result)
    except InputError:
        if names:
            raise
        return  # without digests, images are still known by their ids
    columns = Columns(names, images.listed_images, images.source.root)
    embeddings = columns.added_to(replace(embeddings, columns=(DIGEST_COLUMN,) * bool(images.listings)))
    for partition in partitions_of(embeddings):
        for batch, _ in partition.read(features=False):
            if len(batch) and batch.columns is not None:
                nulls = pa.nulls(len(batch))
                digests = batch.columns[DIGEST_COLUMN] if images.listings else nulls
                values = label_strings(columns.of(batch, partition)[names[0]]) if names else nulls
                yield pa.table([[result.name] * len(batch), batch.ids, digests, values], schema=DETAILS)


def _is_by_folder(group_by: str | None) -> bool:
    return group_by is not None and group_by.lower() == FOLDER


def _kept_column(result: ResultSet, group_by: str | None) -> str | None:
    """Return the column that --keep-columns carried into the results, if it is the one to group by."""
    if group_by is None or _is_by_folder(group_by):
        return None
    return next((name for name in result.record.columns if name.lower() == group_by.lower()), None)
