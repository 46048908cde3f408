"""`gric-ray select`: the images most worth labelling next.

One pass over the findings draws a bounded sample with one image of each scene. One pass over the embeddings fetches
that sample's vectors, and `auditing/coverage.py` orders it.
"""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.coverage import CELL_ROWS, covering_order
from gric_ray.data.embeddings.stored import FEW_ROWS
from gric_ray.data.rows import Array, hash_ids
from gric_ray.detection.fitting.neighbours import SKETCH_DIMENSIONS, sketch
from gric_ray.errors import InputError
from gric_ray.io.row_writer import write_list
from gric_ray.results.embeddings import embeddings_of
from gric_ray.results.export.selection import Selection
from gric_ray.results.lists import IMAGE_COLUMNS, require_count, without_changed_files
from gric_ray.results.overwrite_guard import require_harmless
from gric_ray.results.scenes import SCENE, notes_on_scenes, scenes_of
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
    or labelled are skipped; if all are labelled, the labels are ignored. `sets` are those of `export`. `seed` draws the
    sample of a large collection. `to` also writes the list, as .parquet, .csv or one path a line.
    """
    require_count(count)
    selection = Selection.of(folder, [sets] if isinstance(sets, str) else sets, True, None, None, None, None)
    if to is not None:
        require_harmless(to, selection.folder)
    for note in notes_on_scenes(selection.sets):
        log.warning(note)
    candidates, labelled = _samples(selection, max(CELL_ROWS, _CANDIDATES_PER_PICK * count), seed)
    what = "unlabelled, unflagged"
    if len(labelled) and not len(candidates):
        log.warning("Every kept image has a label, so these are the ones that cover the collection best.")
        candidates, labelled, what = labelled[: max(CELL_ROWS, _CANDIDATES_PER_PICK * count)], labelled[:0], "unflagged"
    candidates, labelled = without_changed_files(candidates, selection.sets), labelled[:_LABELLED_ROWS]
    vectors = _vectors(selection, pa.concat_tables([candidates, labelled]))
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


def _samples(selection: Selection, size: int, seed: int) -> tuple[pa.Table, pa.Table]:
    """Draw the unlabelled and the labelled kept images apart, so that neither is lost among the other."""
    unlabelled, labelled = _Sample(size), _Sample(max(size, _LABELLED_ROWS))
    for result in selection.sets:
        for rows, every in zip(selection.rows(result), scenes_of(result), strict=True):
            scenes = every[SCENE].take(pc.index_in(rows["id"], every["id"].combine_chunks()))
            draws = hash_ids(f"{seed} {result.name} {id_}" for id_ in rows["id"].to_pylist())
            scene_draws = draws.copy()
            scene_draws[np.asarray(scenes.is_valid())] = hash_ids(f"{seed}/{s}" for s in scenes.drop_null().to_pylist())
            rows = pa.table([*rows.select(IMAGE_COLUMNS.names).columns, scene_draws, draws], schema=_SAMPLED)
            unlabelled.add(rows.filter(rows["label"].is_null()))
            labelled.add(rows.filter(rows["label"].is_valid()))
    return unlabelled.table(), labelled.table()


def _vectors(selection: Selection, rows: pa.Table) -> Array:
    """Read the embeddings of these rows, at unit length and in their order."""
    stored = {result.name: embeddings_of(selection.folder, result) for result in selection.sets}
    dimensions, *others = {embeddings.dimensions for embeddings in stored.values()}
    if others:
        raise InputError(f"the sets {', '.join(stored)} were encoded by different models; choose among them with --set")
    dimensions = dimensions if len(rows) * dimensions <= _MAX_WHOLE_VALUES else min(dimensions, SKETCH_DIMENSIONS)
    vectors = np.zeros((len(rows), dimensions), np.float32)
    for name, embeddings in stored.items():
        own = np.flatnonzero(pc.equal(rows["set"], name))
        places = dict(zip(rows["id"].take(own).to_pylist(), own.tolist(), strict=True))
        wanted = replace(embeddings, only_ids=frozenset(places), edits={}, batch_rows=FEW_ROWS)
        for batch, _ in wanted.read():
            vectors[[places[id_] for id_ in batch.ids]] = sketch(batch.features, dimensions)
        if missing := [id_ for id_, place in places.items() if not vectors[place].any()]:
            raise InputError(f"the embedding of {missing[0]} in the set {name} is no longer there; run its job again")
    return vectors
