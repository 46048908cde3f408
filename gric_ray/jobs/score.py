"""`gric-ray score`, and the scoring steps of `gric-ray run`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gric_ray.detection.detector import Detector
from gric_ray.detection.fitting.calibration import shortfall
from gric_ray.detection.methods import needs_pixels
from gric_ray.detection.verdicts import adaptation
from gric_ray.engine.cluster.tasks import parallel_map_for
from gric_ray.engine.encode.targets import EmbeddedSet
from gric_ray.engine.stages.partitions import score_partitions
from gric_ray.engine.stages.pixel_scores import PixelScores, score_pixels
from gric_ray.engine.stages.score import score_sets
from gric_ray.errors import InputError
from gric_ray.jobs.context import JobContext, open_job
from gric_ray.jobs.encoding import KeptLabels, encode_images, encode_targets, set_record, with_late_failures
from gric_ray.jobs.finish import finish_job
from gric_ray.jobs.model_choice import check_sets
from gric_ray.results.layout import SEEN_BY_FIT, TRUSTED
from gric_ray.results.records import ScoredRecord
from gric_ray.settings import Settings


def score(detector: Detector, sources: Mapping[str, str], out: str, settings: Settings, origin: str | None) -> None:
    """Score sets with a fitted detector. `origin` is the folder of its fit, where the report finds trusted images."""
    detector = replace(detector, false_alarm_rate=settings.false_alarm_rate or detector.false_alarm_rate)
    if settings.adapt:
        detector.require_adaptable()
    with open_job(sources, out, replace(settings, decisions=None), detector=detector) as job:
        if settings.decisions:
            job.note("Decisions are not used when scoring; fit the detector with them, or pass them to export.")
        job.note(*check_sets(job.found, job.encoding, detector.encoder, detector.dimensions))
        if needs_pixels(detector.verdict) and not job.has_pixels:
            raise InputError(f"{detector.verdict} gives this detector's verdict and needs images, not embeddings")
        done = encode_images(job, {})
        records = write_scores(job, done, detector, pixel_scores(job, {}, detector), job.writer.manifest.fitted_with)
        finish_job(job, records, has_scored=True, detector_from=origin)


def pixel_scores(job: JobContext, kept_labels: KeptLabels, detector: Detector) -> dict[str, PixelScores]:
    """Run the detector's methods that need the images themselves, if it has any."""
    if job.encoding is None or not any(map(needs_pixels, detector.methods)):
        return {}
    with job.timer("scoring pixels"):
        return score_pixels(partial(encode_targets, job, kept_labels), detector, job.encoding, job.writer.lease)


def write_scores(
    job: JobContext,
    done: Mapping[str, EmbeddedSet],
    detector: Detector,
    from_pixels: Mapping[str, PixelScores],
    fitted_with: Mapping[str, Any] | None,
) -> dict[str, ScoredRecord]:
    """Score every set, after moving the scores that this replaces to history/. Returns the sets' records."""
    writer, records = job.writer, {name: _planned(job, name, result) for name, result in done.items()}
    job.note(shortfall(len(detector.calibration[detector.verdict]), detector.false_alarm_rate))
    with job.timer("scoring"):
        earlier_rows = sum(record.scored for record in writer.manifest.scored.values())
        job.note(writer.replace_scores(records, detector, fitted_with, parallel_map_for(earlier_rows)))
        partitions = {n: score_partitions(n, result.embeddings, job.columns(n)) for n, result in done.items()}
        adapted = {name: done[name].embeddings for name, record in records.items() if record.adapted}
        total = sum(result.usable for result in done.values())
        counts = score_sets(partitions, total, detector, writer.layout, from_pixels, adapted)
    for name, count in counts.items():
        if name in adapted and name not in TRUSTED and not count.adapted:
            job.note(
                f"--adapt left the scores of {name} as they are: no kind of stray stands out enough to learn from."
            )
        records[name] = replace(
            _planned(job, name, with_late_failures(job, name, done[name], count.scored, count.failures)),
            date=records[name].date,
            scored=count.scored,
            flagged=count.flagged,
            accuracy=count.correct / count.labelled if count.labelled else None,
            false_alarm_rate=detector.false_alarm_rate,
        )
    return records


def _planned(job: JobContext, name: str, done: EmbeddedSet) -> ScoredRecord:
    """Return a set's record without the counts that scoring will give."""
    settings, record = job.settings, set_record(job, name, done)
    if settings.decisions and name in SEEN_BY_FIT:
        record = replace(record, decided_until=job.decisions.stored.about(job.sets[name].images).until)
    date = None if name in TRUSTED else settings.date or _earlier_date(job, name, done)
    adapted = settings.adapt and name not in SEEN_BY_FIT
    version = adaptation.VERSION if adapted else None
    return record.extended(ScoredRecord, columns=settings.keep_columns, date=date, adapted=adapted, adaptation=version)


def _earlier_date(job: JobContext, name: str, done: EmbeddedSet) -> str | None:
    """Return the date that a set was last scored with, if it still has those images."""
    earlier, version = job.writer.manifest.scored.get(name), job.sets[name].version
    if not earlier or earlier.images.source_key != version.source_key or done.set_aside:
        return None
    is_rewritten = job.sets[name].found.embeddings and earlier.images.version not in (None, version.version)
    return None if is_rewritten else earlier.date
