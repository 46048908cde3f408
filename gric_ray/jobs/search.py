"""`gric-ray search`: the images that are most like some words or like one image, from one pass over the embeddings."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from gric_ray.data.embeddings.stored import FEW_ROWS, EmbeddingFiles
from gric_ray.data.rows import UNLABELLED, Array, l2_normalise
from gric_ray.data.sources.columns import PATH, Columns
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.io.row_writer import write_list
from gric_ray.jobs.catch_up import catch_up
from gric_ray.results.decisions import read_log
from gric_ray.results.embeddings import embeddings_of
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.results.layout import AUDIT, EMBEDDINGS_DIR, SCORES
from gric_ray.results.lists import IMAGE_COLUMNS, require_count, without_changed_files
from gric_ray.results.overwrite_guard import require_harmless
from gric_ray.results.records import ResultRecord
from gric_ray.results.similarity import (
    IMAGES_TRIED,
    any_matches,
    cosines_to,
    image_vector,
    text_vectors,
    unrelated_words,
)
from gric_ray.results.staleness import out_of_date
from gric_ray.wording import counted

log = logging.getLogger(__name__)

Path = str | os.PathLike[str]

_FOUND = IMAGE_COLUMNS.append(pa.field("similarity", pa.float64()))
_BEST_FIRST = [("similarity", "descending"), ("set", "ascending"), ("id", "ascending")]


def search(
    folder: Path,
    *,
    text: str | None = None,
    like: Path | None = None,
    count: int = 20,
    sets: Sequence[str] | None = None,
    to: Path | None = None,
) -> pa.Table:
    """Return the `count` images that are most like a `text`, or most `like` one image, best first.

    `like` is an image's id, SET=ID, or its path. By default all `sets` are searched. Flagged images are included, and
    those that a decision removed are not. The columns are set, id, path, label and similarity, which is a cosine.
    `to` also writes the list, as .parquet, .csv or one path a line.
    """
    if (text is None) == (like is None):
        raise InputError("search either by text or by example, with one of --text and --like")
    if text is not None and not text.strip():
        raise InputError("--text is empty")
    require_count(count)
    catch_up(folder)
    opened = ResultFolder.finished(folder)
    every = _embedded_sets(opened)
    chosen = _choose_sets(opened, every, sets)
    if to is not None:
        require_harmless(to, opened)
    if text is None:
        vector = _example(every, os.fspath(like or ""), preferred=[result.name for result in chosen])
    else:
        texts = text_vectors(opened, [text, *unrelated_words()], apart=True)
        vector = texts[0]
    decisions, best = read_log(opened), _Best(count)
    for note in out_of_date(opened, [result for result in chosen if result.part != EMBEDDINGS_DIR], decisions):
        log.warning(note)
    for result in chosen:
        edits = decisions.about(result.images).edits
        searched = best.add(result, replace(embeddings_of(opened, result), edits=edits), vector)
        if (lacking := result.record.listed - searched - list(edits.values()).count(None)) > 0:
            log.warning(
                "The search leaves out %s of the set %s, for want of an embedding.",
                counted(lacking, "image"),
                result.name,
            )
    if text is not None and len(best.table) and not any_matches(best.vectors, vector, texts[1:]):
        log.warning("Nothing here is close to “%s”. These are only the least unlike it.", text)
    found = without_changed_files(best.table, chosen)
    if to is not None:
        write_list([found], to)
    return found


class _Best:
    """The best matches so far, and the embeddings of the first few."""

    def __init__(self, count: int) -> None:
        self._count, self._first = count, list[tuple[float, Array]]()
        self.table = _FOUND.empty_table()

    @property
    def vectors(self) -> list[Array]:
        return [vector for _, vector in self._first]

    def add(self, result: ResultSet, embeddings: EmbeddingFiles, vector: Array) -> int:
        """Go through one set's embeddings, and return how many there are."""
        images, waiting, searched = result.images, [self.table], 0
        columns = Columns(listed=images.listed_images, root=images.source.root)
        for batch, cosines in cosines_to(vector, replace(columns.added_to(embeddings), batch_rows=FEW_ROWS)):
            least = self.table["similarity"][-1].as_py() if len(self.table) == self._count else -np.inf
            cosines, searched = np.clip(cosines, -1, 1), searched + len(batch)
            rows = np.flatnonzero(cosines >= least)
            if not len(rows):
                continue
            near, cosines = batch[rows], cosines[rows]
            if images.has_own_files:
                paths = list(map(images.path_of, near.ids))
            else:
                given = columns.of(near).get(PATH, pa.nulls(len(near))).to_pylist()
                paths = [images.follow(path) if path else id_ for path, id_ in zip(given, near.ids, strict=True)]
            labels = pa.array(near.labels, pa.string(), mask=near.labels == UNLABELLED)
            waiting.append(pa.table([[result.name] * len(near), near.ids, paths, labels, cosines], schema=_FOUND))
            first = np.argsort(-cosines)[:IMAGES_TRIED]
            self._first += zip(cosines[first], l2_normalise(near.features[first]), strict=True)
            self._first = sorted(self._first, key=lambda match: -match[0])[:IMAGES_TRIED]
            if sum(map(len, waiting)) >= 2 * self._count:
                waiting = [self._keep_best(waiting)]
        self._keep_best(waiting)
        return searched

    def _keep_best(self, tables: Sequence[pa.Table]) -> pa.Table:
        self.table = pa.concat_tables(tables).sort_by(_BEST_FIRST)[: self._count]
        return self.table


def _embedded_sets(folder: ResultFolder) -> dict[str, ResultSet]:
    """Return every set of a folder by name, whether it was audited, scored or only embedded."""
    found = dict(folder.results.get(SCORES, {})) | folder.results.get(AUDIT, {})
    for name, record in folder.manifest.sets.items():
        if name not in found:
            found[name] = ResultSet(
                EMBEDDINGS_DIR, name, record.extended(ResultRecord), folder.images(name, record), ""
            )
    return found


def _choose_sets(folder: ResultFolder, every: Mapping[str, ResultSet], asked: Sequence[str] | None) -> list[ResultSet]:
    """Return the sets that were asked for, or else all, with each version of a source once and preferably audited."""
    names = [asked] if isinstance(asked, str) else list(dict.fromkeys(asked or ()))
    if unknown := [name for name in names if name not in every]:
        raise InputError(f"{folder.root} has no set {unknown[0]!r}; its sets are {', '.join(every)}")
    return [every[name] for name in names] or _distinct(list(every.values()))


def _distinct(results: Sequence[ResultSet]) -> list[ResultSet]:
    """Leave out a set whose images another set has too, as when a detector was fitted on what an audit kept."""
    found: dict[object, ResultSet] = {}
    for result in sorted(results, key=lambda result: result.part != AUDIT):
        found.setdefault((result.images.version, result.images.date), result)
    return list(found.values())


def _example(every: Mapping[str, ResultSet], like: str, preferred: Sequence[str]) -> Array:
    """Find the embedding of the image that `like` names, by its id, as SET=ID, or by its path."""
    if not like:
        raise InputError("--like is empty")
    name, _, id_ = like.partition("=")
    results = _distinct(list(every.values()))
    readings = (
        [(every[name], like) for name in preferred],
        [(result, like) for result in results if result.name not in preferred],
        [(every[name], id_)] if name in every else [],
        [(result, id_) for result in results for id_ in result.images.ids_at(files.normalise_path(like))],
    )
    for places in readings:
        vectors = {(result.name, id_): image_vector(result.images.embeddings.files, id_) for result, id_ in places}
        found = {key: vector for key, vector in vectors.items() if vector is not None}
        if len({vector.tobytes() for vector in found.values()}) > 1:
            choices = " or ".join(f"{name}={id_}" for name, id_ in found)
            raise InputError(f"{like!r} names different images in several sets; write --like {choices}")
        if found:
            return next(iter(found.values()))
    raise InputError(
        f"no embedded image of {', '.join(every)} has the id or path {like!r}; "
        "--like takes an image of this folder, as `gric-ray export` lists them"
    )
