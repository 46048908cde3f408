"""`gric-ray select`: the images most worth labelling next.

One pass over the findings draws a bounded sample with one image of each scene. One pass over the embeddings fetches
that sample's vectors, and `auditing/coverage.py` orders it.
"""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.coverage import CELL_ROWS, covering_order
from gric_ray.data.embeddings.stored import FEW_ROWS, EmbeddingFiles
from gric_ray.data.rows import Array, hash_ids
from gric_ray.detection.fitting.neighbours import SKETCH_DIMENSIONS, sketch
from gric_ray.errors import InputError
from gric_ray.io.row_writer import write_list
from gric_ray.jobs.catch_up import catch_up
from gric_ray.results.embeddings import embeddings_of
from gric_ray.results.export.selection import Selection
from gric_ray.results.layout import AUDIT, ID
from gric_ray.results.lists import IMAGE_COLUMNS, require_count, without_changed_files
from gric_ray.results.overwrite_guard import require_harmless
from gric_ray.results.scenes import SCENE, kept_images, notes_on_scenes, scenes_of
from gric_ray.wording import counted

log = logging.getLogger(__name__)

Path = str | os.PathLike[str]

_CANDIDATES_PER_PICK, _LABELLED_ROWS = 4, 8192
_MAX_WHOLE_VALUES = 20_000_000  # 80 MB; a larger sample is projected to fewer dimensions
_SAMPLED = pa.schema([*IMAGE_COLUMNS, ("scene_draw", pa.uint64()), ("draw", pa.uint64())])


def select(
    folder: Path, *, count: int, sets: Sequence[str] | None = None, seed: int = 0, to: Path | None = None
) -> pa.Table:
    """Return the `count` images most worth labelling next, best first, with the columns set, id, path and label.

    They cover the collection, repeat no scene, and lie where labelled images are few. Images that are flagged, removed
    or labelled are skipped; if all are labelled, the labels are ignored. By default `sets` are the audited ones, or
    else the checked ones. `seed` draws the sample of a large collection. `to` also writes the list, as .parquet, .csv
    or one path a line.
    """
    require_count(count)
    catch_up(folder)
    selection, size = kept_images(folder, sets), max(CELL_ROWS, _CANDIDATES_PER_PICK * count)
    if to is not None:
        require_harmless(to, selection.folder)
    for note in notes_on_scenes(selection.sets):
        log.warning(note)
    stored = {result.name: embeddings_of(selection.folder, result) for result in selection.sets}
    dimensions, *others = {embeddings.dimensions for embeddings in stored.values()}
    if others:
        raise InputError(f"the sets {', '.join(stored)} were encoded by different models; choose among them with --set")
    # They are sampled apart, so that neither is lost among the other.
    unlabelled, known = _Sample(size), _Sample(max(size, _LABELLED_ROWS))
    for rows in _drawn(selection, seed):
        unlabelled.add(rows.filter(rows["label"].is_null()))
        known.add(rows.filter(rows["label"].is_valid()))
    candidates, labelled, what = unlabelled.table(), known.table(), "unlabelled, unflagged"
    if len(labelled) and not len(candidates):
        log.warning("Every kept image has a label, so these are the ones that cover the collection best.")
        candidates, labelled, what = labelled[:size], labelled[:0], "unflagged"
    elif beside := _sets_beside(selection, dimensions):
        for rows in _drawn(kept_images(folder, list(beside)), seed):
            known.add(rows.filter(rows["label"].is_valid()))
        labelled, stored = known.table(), stored | beside
    candidates = without_changed_files(candidates, selection.sets)
    is_new_scene = ~np.isin(candidates["scene_draw"].to_numpy(), labelled["scene_draw"].to_numpy())
    if is_new_scene.sum() >= count:  # another shot of a labelled scene is a last resort
        candidates = candidates.filter(is_new_scene)
    vectors = _vectors(stored, pa.concat_tables([candidates, labelled[:_LABELLED_ROWS]]), dimensions)
    picks = covering_order(vectors[: len(candidates)], vectors[len(candidates) :], count)
    if len(picks) < count:
        log.warning(
            "The list is shorter than %s: the %s images show only %s.", f"{count:,}", what, counted(len(picks), "scene")
        )
    chosen = candidates.take(picks).select(IMAGE_COLUMNS.names)
    if to is not None:
        write_list([chosen], to)
    return chosen


class _Sample:
    """One image of each of the `size` scenes with the smallest draws, so that a scene of many frames counts once."""

    def __init__(self, size: int) -> None:
        self._size, self._waiting, self._largest = size, [_SAMPLED.empty_table()], np.uint64(2**64 - 1)

    def add(self, rows: pa.Table) -> None:
        self._waiting.append(rows.filter(rows["scene_draw"].to_numpy() <= self._largest))
        if sum(map(len, self._waiting)) > 2 * self._size:
            self._waiting = [self.table()]
            if len(self._waiting[0]) == self._size:
                self._largest = self._waiting[0]["scene_draw"].to_numpy()[-1]

    def table(self) -> pa.Table:
        rows = pa.concat_tables(self._waiting).sort_by([("scene_draw", "ascending"), ("draw", "ascending")])
        return rows.take(np.unique(rows["scene_draw"].to_numpy(), return_index=True)[1][: self._size])


def _drawn(selection: Selection, seed: int) -> Iterator[pa.Table]:
    """Yield the kept images, each with a seeded random number of its own and one that its whole scene shares."""
    for result in selection.sets:
        for rows, every in zip(selection.rows(result), scenes_of(result), strict=True):
            scenes = every[SCENE].take(pc.index_in(rows["id"], every["id"].combine_chunks()))
            draws = hash_ids(f"{seed} {result.name} {id_}" for id_ in rows["id"].to_pylist())
            scene_draws = draws.copy()
            scene_draws[np.asarray(scenes.is_valid())] = hash_ids(f"{seed}/{s}" for s in scenes.drop_null().to_pylist())
            yield pa.table([*rows.select(IMAGE_COLUMNS.names).columns, scene_draws, draws], schema=_SAMPLED)


def _sets_beside(selection: Selection, dimensions: int) -> dict[str, EmbeddingFiles]:
    """Return the embeddings of the sets whose labels count although nothing is picked from them.

    Those are the other audited sets, or the trusted images that scored sets were compared with.
    """
    results, chosen = selection.folder.results[selection.part], {result.name for result in selection.sets}
    names = (name for name in results if name not in chosen and (selection.part == AUDIT or name == ID))
    found = {name: embeddings_of(selection.folder, results[name]) for name in names}
    return {name: embeddings for name, embeddings in found.items() if embeddings.dimensions == dimensions}


def _vectors(stored: Mapping[str, EmbeddingFiles], rows: pa.Table, dimensions: int) -> Array:
    """Read the embeddings of these rows, at unit length and in their order."""
    dimensions = dimensions if len(rows) * dimensions <= _MAX_WHOLE_VALUES else min(dimensions, SKETCH_DIMENSIONS)
    vectors = np.zeros((len(rows), dimensions), np.float32)
    for name in rows["set"].unique().to_pylist():
        own = np.flatnonzero(pc.equal(rows["set"], name))
        places = dict(zip(rows["id"].take(own).to_pylist(), own.tolist(), strict=True))
        wanted = replace(stored[name], only_ids=frozenset(places), batch_rows=FEW_ROWS)
        for batch, _ in wanted.read():
            vectors[[places[id_] for id_ in batch.ids]] = sketch(batch.features, dimensions)
        if missing := [id_ for id_, place in places.items() if not vectors[place].any()]:
            raise InputError(f"the embedding of {missing[0]} in the set {name} is no longer there; run its job again")
    return vectors
