"""The steps that `audit --boxes` adds to an audit, once its images are encoded and judged as wholes."""

import functools
import logging
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gric_ray.auditing.boxes.crop_choice import Doubts
from gric_ray.data.sources.listings import Listings
from gric_ray.data.sources.loose_files import LooseFiles
from gric_ray.engine.cluster.tasks import parallel_map_for
from gric_ray.engine.encode.selection import choose_encoding
from gric_ray.engine.encode.targets import EncodeTarget
from gric_ray.engine.stages.boxes import scores
from gric_ray.engine.stages.boxes.crops import CropStage
from gric_ray.engine.stages.boxes.heads import MIN_IMAGES, class_sizes, fit_heads
from gric_ray.engine.stages.boxes.lost_patches import restore_patches
from gric_ray.engine.stages.boxes.pieces import BoxSurvey, cut_into_pieces
from gric_ray.engine.stages.partitions import Partition
from gric_ray.io import tables
from gric_ray.io.parallel import ParallelMap
from gric_ray.jobs.context import JobContext
from gric_ray.models.model import describe
from gric_ray.results.layout import CROPS, LISTING_DIR
from gric_ray.results.records import BoxCounts
from gric_ray.settings import DEFAULT_MODEL
from gric_ray.wording import counted

log = logging.getLogger(__name__)

_ROWS_PER_IMAGE = 20  # judging an image's boxes takes at least as long as scoring this many embeddings
_MAX_SMALL_SHARE = 0.25


def audit_boxes(job: JobContext, partitions: Sequence[Partition]) -> dict[str, BoxCounts]:
    """Write boxes/ for every set of the job, and return each set's counts."""
    layout, counts = job.writer.layout, dict.fromkeys(job.sets, BoxCounts())
    parallel_map = parallel_map_for(_ROWS_PER_IMAGE * sum(partition.embeddings.rows for partition in partitions))
    surveys = parallel_map(partial(cut_into_pieces, layout, job.settings.seed), partitions)
    survey = functools.reduce(BoxSurvey.add, surveys, BoxSurvey())
    classes, thresholds = survey.classes, {}
    with job.timer("boxes"):
        log.info("Checking the boxes of %s", counted(survey.images_with_boxes, "image"))
        doubts = _score(job, survey, parallel_map)
    if doubts and doubts.need_crops:
        with job.timer("crops"):
            counts |= _judge_by_crops(job, survey, CropStage(doubts, class_sizes(survey), parallel_map))
    with job.timer("boxes"):
        if doubts:
            histograms = parallel_map(partial(scores.count_scores, len(classes)), survey.pieces)
            thresholds = functools.reduce(operator.add, histograms).thresholds()
        written = parallel_map(partial(scores.write_findings, list(classes), thresholds), survey.pieces)
        for piece, some in zip(survey.pieces, written, strict=True):
            counts[piece.set_name] += some
    tables.remove_parts(layout.work)
    if (small := sum(some.smaller_than_a_patch for some in counts.values())) > _MAX_SMALL_SHARE * survey.boxes.total():
        job.note(
            f"{small:,} of the boxes are smaller than one of the model's patches, so their places are hardly checked. "
            "A higher --box-resolution, with a new --out, would see them."
        )
    return counts


def _score(job: JobContext, survey: BoxSurvey, parallel_map: ParallelMap) -> Doubts | None:
    """Fit the heads and score every box. Returns None if there is too little to fit on."""
    assert job.encoding
    if lacking := [piece for piece in survey.pieces if piece.lacks_patches]:
        log.info("Encoding again the images whose patch features are gone")
        restore_patches(lacking, job.encoding)
    if (heads := fit_heads(survey, parallel_map)) is None:
        job.note(f"Only the boxes' geometry was checked. Their contents need {MIN_IMAGES} different images with boxes.")
        return None
    return functools.reduce(
        operator.add, parallel_map(partial(scores.score_piece, heads, survey.classes), survey.pieces)
    )


def _judge_by_crops(job: JobContext, survey: BoxSurvey, stage: CropStage) -> dict[str, BoxCounts]:
    """Encode crops with the model that was named, or else with the default one, which can read small print."""
    assert job.encoding
    model = describe(job.settings.model or DEFAULT_MODEL)
    log.info(
        "Some classes look alike or are small, so crops of the doubtful boxes are encoded with %s", model.spec.model
    )
    encoding = choose_encoding(model, job.settings, None, binding=False).with_levels(job.encoding.spec.levels)
    encoding = replace(encoding, settings=replace(job.settings, gpu_decode=False))
    subfolder = f"{CROPS}/{tables.digest_of(encoding.spec.identity)}"

    def target_of(name: str) -> EncodeTarget:
        listings = Listings(job.writer.layout.inside(subfolder).of_set(LISTING_DIR, name))
        store = job.writer.store(name, encoding.spec, encoding.decoder.signature, subfolder)
        return EncodeTarget(name, LooseFiles.name, listings, store)

    crops = stage.run(survey.pieces, target_of, encoding, job.writer.lease)
    return {name: BoxCounts(crops=count, crop_folder=subfolder) for name, count in crops.items()}
