"""Gives a fit the altered copies that make it tolerate a change of camera, and stores them for the next fit."""

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Batch, hash_vectors
from gric_ray.detection.fitting.nuisance import AlteredCopies
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.stages.altered_copies import Copies, CopyEmbedder, embed_from_files
from gric_ray.errors import GricRayError
from gric_ray.jobs.context import JobContext
from gric_ray.models.choice import describe_model
from gric_ray.results.altered_copies import as_table, read_altered_copies
from gric_ray.results.layout import ID


def copy_embedder(job: JobContext, spec: EncoderSpec | None) -> CopyEmbedder | None:
    """Prepare to alter trusted images. Returns None if that is switched off, or the user gave only embeddings."""
    images, known = job.sets[ID].images, read_altered_copies(job.writer.layout)
    if job.settings.flag_camera_changes or not (images.listings and spec):
        return None
    # Stored embeddings must be enough for a fit. It gets no new copies then, and says so if that leaves too few.
    out_of_reach = (GricRayError,) if job.sets[ID].link else ()
    try:
        model = job.choice.model or describe_model(job.settings, spec)
    except out_of_reach:
        return CopyEmbedder(known, lambda _: {})
    encoding = EncodingConfig(spec, model.weight_bytes, gpus=0, settings=job.settings)

    def embed(originals: Batch) -> Copies:
        try:
            return embed_from_files(images, encoding, originals)
        except out_of_reach:
            return {}

    return CopyEmbedder(known, embed)


def store_copies(job: JobContext, copies: AlteredCopies, known: Copies) -> None:
    """Store the copies that a fit used, unless all of them were `known`."""
    used = dict(zip(hash_vectors(copies.originals.features).tolist(), copies.altered, strict=True))
    job.log.altered_copies = len(used.keys() - known.keys())
    if job.log.altered_copies:
        job.writer.write_altered_copies(as_table(used))
