"""Finds the embeddings that a result was made from, and those of the images that an audit keeps."""

from dataclasses import replace

from gric_ray.data.embeddings.stored import EmbeddingFiles, partitions_of
from gric_ray.data.sources.parquet_embeddings import FoundEmbeddings
from gric_ray.errors import GricRayError, InputError
from gric_ray.io import tables
from gric_ray.results.decisions import read_log
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.results.layout import AUDIT, ID, SCORES
from gric_ray.results.staleness import require_sound_audit


def embeddings_of(folder: ResultFolder, result: ResultSet) -> EmbeddingFiles:
    """Return the embeddings of exactly the images that a set was scored or audited on."""
    record = result.record
    if record.from_audit is None:
        return _as_recorded(result).files
    link = folder.link(record.source)
    if not (link and link.audit and link.audit.inputs == record.from_audit):
        raise InputError(f"{record.source} no longer holds the audit that the set {result.name} was taken from")
    kept = kept_by_audit(ResultFolder.open(link.root), link.name).files
    decided = read_log(folder).about(result.images).as_of(record.decided_until)
    return _filtered(replace(kept, edits=decided.edits), result)


def kept_by_audit(folder: ResultFolder, name: str) -> FoundEmbeddings:
    """Return an audited set's embeddings, so that reading them gives only the images that it found clean."""
    result = folder.results[AUDIT][name]
    require_sound_audit(folder.manifest, name)
    changed = InputError(
        f"the embeddings of the set {name} have changed since {folder.root} was audited; audit it again"
    )
    if not result.images.is_current:
        raise changed
    found = _as_recorded(result)
    partitions = {folder.layout.findings_file(name, some): some for some in partitions_of(found.files)}
    if partitions.keys() != tables.parts(result.folder).keys():
        raise changed
    parts = [replace(part, findings=url) for url, some in partitions.items() for part in some.parts]
    return replace(
        found, files=replace(found.files, parts=parts), names=dict(folder.manifest.audits[name].names), damaged=[]
    )


def trusted_set(folder: ResultFolder) -> tuple[ResultFolder, ResultSet]:
    """Return the set that a folder's detector was fitted on, with the folder that holds it."""
    run = folder.manifest.run
    origin = (
        ResultFolder.if_present(run.detector_from) if run.detector_from and ID not in folder.manifest.scored else None
    )
    holders = [holder for holder in (folder, folder.owner, origin) if holder and ID in holder.manifest.scored]
    for holder in holders:
        theirs = holder.manifest.run.detector
        if holder is folder or (theirs and run.detector and theirs.fit == run.detector.fit):
            return holder, holder.results[SCORES][ID]
    if holders:
        raise GricRayError(f"{holders[-1].root} now holds another detector")
    raise GricRayError("the folder of the job that fitted the detector is not at hand")


def _as_recorded(result: ResultSet) -> FoundEmbeddings:
    found = result.images.embeddings
    return replace(found, files=_filtered(found.files, result))


def _filtered(embeddings: EmbeddingFiles, result: ResultSet) -> EmbeddingFiles:
    labels = result.record.kept_labels
    keep = None if labels is None else frozenset(labels)
    return replace(embeddings, keep=keep, ignore_labels=result.record.ignores_labels, exclude=result.record.exclude)
