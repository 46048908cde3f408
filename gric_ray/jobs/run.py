"""`gric-ray run` and `gric-ray fit`: encode the sets, fit a detector on the trusted one, and score them all."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial

from gric_ray.data.rows import Grouping
from gric_ray.data.sources.groups import grouping_of
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.detection.methods import method_of, needs_pixels
from gric_ray.detection.training import Fit, calibrated
from gric_ray.engine.cluster.reduce import DistributedRows
from gric_ray.engine.cluster.tasks import run_here_or_on_worker
from gric_ray.engine.encode.targets import EmbeddedSet
from gric_ray.engine.stages.file_sample import measure_sample
from gric_ray.engine.stages.patch_bank import with_patch_banks
from gric_ray.errors import InputError
from gric_ray.jobs.altered_copies import copy_embedder, store_copies
from gric_ray.jobs.context import JobContext, open_job
from gric_ray.jobs.encoding import encode_images, encode_targets
from gric_ray.jobs.feedback import gather_feedback, require_same_model
from gric_ray.jobs.finish import finish_job
from gric_ray.jobs.fit_checks import check_labels, model_of_fit, notes_on_classes, notes_on_labels, prepare_fit
from gric_ray.jobs.score import pixel_scores, write_scores
from gric_ray.models.fit_setup import FitSetup
from gric_ray.results.layout import CALIBRATION, ID, TRUSTED
from gric_ray.results.same_fit import stored_equivalent
from gric_ray.settings import Settings
from gric_ray.wording import counted

log = logging.getLogger(__name__)


def run(sources: Mapping[str, str], out: str, settings: Settings) -> None:
    """Fit on the set `id`, calibrate on the set `calibration` if there is one, and score every set."""
    vocabulary = Vocabulary(settings)
    _check_detectors(settings)
    with open_job(sources, out, settings, vocabulary=vocabulary, with_classes=TRUSTED) as job:
        trusted = job.sets[ID].found
        with job.timer("model"):
            counts = {name: found.label_counts for name, found in job.found.items() if name in TRUSTED}
            kept_labels = check_labels(counts, vocabulary, settings)
            spec, dimensions = model_of_fit(job, trusted, counts[ID], kept_labels[ID], vocabulary)
            if settings.k is not None and settings.k >= dimensions:
                raise InputError(f"--k must be below the {dimensions} dimensions of the embeddings")
            require_same_model(job, spec, dimensions)
            prepare = partial(prepare_fit, job, trusted, kept_labels[ID], vocabulary, spec, has_pixels=job.has_pixels)
            _groupings(job)  # refuses an unknown column
            setup = prepare(counts[ID]) if trusted.is_listed else None
        done = encode_images(job, kept_labels)
        with job.timer("model"):  # only now are the labels of every tar known
            counts = {name: result.label_counts for name, result in done.items() if name in TRUSTED}
            check_labels(counts, vocabulary, settings)
            setup = setup or prepare(counts[ID])
            if job.encoding and not trusted.embeddings:  # encoding may have measured a range of values
                setup = replace(setup, spec=job.encoding.spec)
            job.note(*notes_on_labels(counts, kept_labels, settings), *vocabulary.notes)
        with job.timer("fitting"):
            fit = _fit(job, done, setup)
            paths = dict.fromkeys(fit.sample_ids)
            files = measure_sample(job.sets[ID].images, paths, done[ID].usable, settings.max_pixels)
            detector = replace(fit.detector, trusted_files=files)
            if job.encoding and job.has_pixels:
                detector = with_patch_banks(
                    detector, fit.trusted_sample, encode_targets(job, kept_labels)[0][0], job.encoding
                )
        from_pixels = pixel_scores(job, kept_labels, detector)
        if held_out := from_pixels.get(CALIBRATION if CALIBRATION in done else ID):
            detector = calibrated(detector, fit.held_out, held_out.of_held_out(fit.held_out))
        job.note(*notes_on_classes(detector))
        detector = stored_equivalent(detector, job.writer.layout.detector) or detector  # so that its other scores stay
        finish_job(job, write_scores(job, done, detector, from_pixels, asdict(settings)), has_scored=True)


def _check_detectors(settings: Settings) -> None:
    for name in set(settings.detectors) - {"all"}:
        method_of(name)
    if any(needs_pixels(name) for name in settings.detectors[:1] if name != "all"):
        for flag in (flag for flag in ("adapt", "decisions") if getattr(settings, flag)):
            raise InputError(f"--{flag} needs a first detector that uses embeddings, not {settings.detectors[0]}")


def _groupings(job: JobContext) -> tuple[Grouping | None, Grouping | None]:
    """Return the --group-by lookups of the trusted set and of the calibration set."""

    def of_set(name: str) -> Grouping | None:
        return grouping_of(job.sets[name].found, job.sets[name].images.listed_images, job.settings.group_by)

    trusted = of_set(ID)
    try:
        return trusted, of_set(CALIBRATION) if CALIBRATION in job.sets else None
    except InputError:
        job.note(f"The calibration set has no column {job.settings.group_by!r}, so each of its images counts alone.")
        return trusted, None


def _fit(job: JobContext, done: Mapping[str, EmbeddedSet], setup: FitSetup) -> Fit:
    """Fit the detector. With --decisions, removed images are left out, and no reviewed image calibrates it."""
    log.info("Fitting on %s", counted(done[ID].usable, "image"))
    rows = {name: done[name].embeddings for name in (ID, CALIBRATION) if name in done}
    edits = {name: job.decisions.about(job.sets[name].images).edits if job.settings.decisions else {} for name in rows}
    if CALIBRATION in rows:
        edits[CALIBRATION] = dict.fromkeys(edits[CALIBRATION])
    edited = {name: DistributedRows(replace(some, edits={**some.edits, **edits[name]})) for name, some in rows.items()}
    (grouping, calibration_grouping), embedder = _groupings(job), copy_embedder(job, setup.spec)
    work = partial(
        setup.fit,
        edited[ID],
        job.settings,
        calibration=edited.get(CALIBRATION),
        grouping=grouping,
        feedback=gather_feedback(job, done, setup.spec),
        reviewed=frozenset(edits[ID]),
        calibration_grouping=calibration_grouping,
        make_copies=embedder,
    )
    fit = run_here_or_on_worker(sum(some.rows for some in rows.values()), work)
    job.note(*fit.notes)
    if embedder and fit.altered_copies:
        store_copies(job, fit.altered_copies, embedder.known)
    return fit
