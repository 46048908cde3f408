"""Finds the embeddings of the images that --decisions removed or kept, for a detector or an audit to learn from."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import Array, hash_ids
from gric_ray.data.sources.parquet_embeddings import FoundEmbeddings
from gric_ray.detection.fitting.feedback import MAX_EXAMPLES, Feedback
from gric_ray.engine.cluster.reduce import DistributedRows
from gric_ray.engine.encode.targets import EmbeddedSet
from gric_ray.errors import InputError
from gric_ray.jobs.context import JobContext
from gric_ray.jobs.decisions import JobDecisions
from gric_ray.models.choice import check_compatible
from gric_ray.reporting.similarity import fetch
from gric_ray.results.decisions import REMOVE
from gric_ray.results.folder import ResultSet
from gric_ray.results.images import ImageSet
from gric_ray.results.layout import AUDIT
from gric_ray.results.scenes import SCENE, scenes_of
from gric_ray.wording import counted


def require_same_model(job: JobContext, spec: EncoderSpec | None, dimensions: int) -> None:
    """Refuse --decisions on another model's embeddings, unless some are on this job's own images."""
    given = job.decisions.given
    if not len(given) or any(len(given.about(one.images).rows) for one in job.sets.values()):
        return
    decided = (result.images for result in _reviewed_results(job) if len(given.about(result.images).rows))
    for found in itertools.islice(filter(None, map(_stored_embeddings, decided)), 1):
        _require_model(found, spec, dimensions, f"What was reviewed in {job.settings.decisions}")


def gather_feedback(job: JobContext, done: Mapping[str, EmbeddedSet], spec: EncoderSpec | None) -> Feedback | None:
    """Return the examples that --decisions gives, from this job's sets and from those of any earlier day."""
    decisions, dimensions = job.decisions, next(iter(done.values())).embeddings.dimensions
    if not len(decisions.given):
        return None
    results = list(_reviewed_results(job))
    own = [(job.sets[name].images, _unfiltered(result.embeddings)) for name, result in done.items()]
    waiting, looks_normal = decisions.given.standing_keys, _removed_as_copy_or_mislabelled(decisions, results)
    used, removed, kept = 0, [np.zeros((0, dimensions), np.float32)], [np.zeros((0, dimensions), np.float32)]
    for images, embeddings in (*own, *((result.images, None) for result in results)):
        rows = _standing(decisions, images, waiting) if waiting else []
        if rows and (embeddings := embeddings or _usable_embeddings(images, spec, dimensions)):
            waiting, used = waiting - {row["key"] for row in rows}, used + len(rows)
            strays = [row["id"] for row in rows if row["decision"] == REMOVE and row["key"] not in looks_normal]
            removed.append(_vectors(embeddings, strays))
            kept.append(_vectors(embeddings, [row["id"] for row in rows if row["decision"] != REMOVE]))
    feedback = Feedback.of(np.concatenate(removed), np.concatenate(kept))
    examples = f"{len(feedback.removed)} removed and {len(feedback.kept)} kept examples"
    job.note(f"{counted(used, 'decision')} {'gives' if used == 1 else 'give'} {examples}.")
    if waiting:
        reason = "the embeddings of those images are gone, or are of another model"
        job.note(f"Not learning from {counted(len(waiting), 'decision')}: {reason}.")
    return feedback


def _reviewed_results(job: JobContext) -> Iterator[ResultSet]:
    """Yield every set that a decision may have been made on, the current ones before those in history/."""
    named = [job.decisions.asked.folder if job.decisions.asked else None, *job.decisions.linked]
    folders = {folder.root: folder for folder in named if folder} | {job.folder.root: job.folder}
    archived = [entry for folder in folders.values() for entry in folder.history()]
    for folder in (*folders.values(), *archived):
        yield from folder.result_sets


def _standing(decisions: JobDecisions, images: ImageSet, keys: set[str]) -> list[dict[str, str]]:
    """Return the id, key and latest decision of each image of a set that has a given decision with one of `keys`."""
    given = decisions.given.about(images).standing.select(["id", "key"]).to_pylist()
    key_by_id = {row["id"]: row["key"] for row in given if row["key"] in keys}
    latest = decisions.about(images).standing.select(["id", "decision"]).to_pylist() if key_by_id else []
    return [row | {"key": key_by_id[row["id"]]} for row in latest if row["id"] in key_by_id]


def _removed_as_copy_or_mislabelled(decisions: JobDecisions, results: Sequence[ResultSet]) -> set[str]:
    """Return the keys of decisions on mislabelled images, copies and shots of one scene, which are no strays."""
    keys = set[str]()
    for result in (result for result in results if result.part == AUDIT):
        given = decisions.given.about(result.images).standing
        for table in scenes_of(result, ["is_stray", "is_wrong_label"]) if len(given) else ():
            has_other_fault = pc.or_(table["is_wrong_label"], pc.is_valid(table[SCENE]))
            ids = table["id"].filter(pc.and_not(has_other_fault, table["is_stray"]))
            keys.update(given["key"].filter(pc.is_in(given["id"], ids.combine_chunks())).to_pylist())
    return keys


def _stored_embeddings(images: ImageSet) -> FoundEmbeddings | None:
    """Return the embeddings of an earlier set, or None if they are gone."""
    with contextlib.suppress(InputError):
        return images.embeddings
    return None


def _usable_embeddings(images: ImageSet, spec: EncoderSpec | None, dimensions: int) -> EmbeddingFiles | None:
    with contextlib.suppress(InputError):
        _require_model(images.embeddings, spec, dimensions, images.name)
        return images.embeddings.files
    return None


def _require_model(found: FoundEmbeddings, spec: EncoderSpec | None, dimensions: int, what: str) -> None:
    if spec and found.encoder:
        check_compatible(spec, found.encoder, what)
    if found.files.dimensions != dimensions:
        raise InputError(f"{what} has embeddings of another model")


def _unfiltered(embeddings: EmbeddingFiles) -> EmbeddingFiles:
    """Undo an audit's selection, since the images that it leaves out are the ones to learn from."""
    return replace(embeddings, parts=[replace(part, findings=None) for part in embeddings.parts], edits={})


def _vectors(embeddings: EmbeddingFiles, ids: list[str]) -> Array:
    if not ids:
        return np.zeros((0, embeddings.dimensions), np.float32)
    some = frozenset(ids[at] for at in np.argsort(hash_ids(ids))[:MAX_EXAMPLES])
    return fetch(DistributedRows(replace(embeddings, only_ids=some)), some).features
