"""The last steps of every job: verdicts, metrics, the report, and then run.json."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial

import pyarrow as pa

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.detection.detector import Detector
from gric_ray.engine.cluster.reduce import DistributedRows
from gric_ray.engine.cluster.tasks import run_here_or_on_worker
from gric_ray.errors import InputError
from gric_ray.jobs.context import JobContext
from gric_ray.jobs.verdicts import judge_sets
from gric_ray.jobs.versions import installed_versions
from gric_ray.reporting import write_report
from gric_ray.reporting.pictures import pictures_to_save
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import ID_TEST, SCORES, TRUSTED
from gric_ray.results.manifest import DetectorSummary, RunRecord
from gric_ray.results.metrics import METRICS_TABLE, compare_sets
from gric_ray.results.records import Json, SetRecord
from gric_ray.results.staleness import out_of_date


def finish_job(
    job: JobContext,
    records: Mapping[str, SetRecord],
    *,
    has_scored: bool = False,
    detector_from: str | None = None,
    encoder: EncoderSpec | None = None,
) -> None:
    """Record the job's sets, and bring the whole folder up to date. What earlier jobs left stays part of the result.

    `encoder` is the model of a job that encoded nothing itself.
    """
    writer = job.writer
    writer.mark_unfinished()
    writer.record_sets(records)
    manifest = writer.manifest
    run = RunRecord(
        versions=installed_versions(),
        settings=asdict(job.settings),
        encoder=job.encoding.spec if job.encoding else encoder,
        latest=tuple(records),
        started_at=job.log.started_at,
        encoding=job.log.encoding,
        altered_copies=job.log.altered_copies,
        detector_from=detector_from if has_scored else manifest.run.detector_from,
    )
    # Earlier days are not read again, so their rows do not count towards where these steps run.
    rows = sum(record.listed for name, record in manifest.sets.items() if name in records or name in TRUSTED)
    rows += sum(record.audited for record in manifest.audits.values())
    detector = Detector.load(writer.layout.detector) if manifest.scored else None
    if detector:
        with job.timer("metrics"):
            rate = job.settings.false_discovery_rate if has_scored else manifest.false_discovery_rate
            judge_sets(writer, detector, rate, job.settings.max_pixels)
            metrics = _metrics(job, rows)
        run = replace(run, metrics=metrics, detector=DetectorSummary.of(detector), encoder=detector.encoder)
        job.note(_advice_to_adapt(job, detector) if has_scored else None)
    job.note(*_notes_on_earlier_results(job))
    if manifest.results:
        with job.timer("report"):
            if has_scored:
                _save_pictures(job)
            folder = ResultFolder(writer.layout, replace(writer.manifest, run=replace(run, notes=tuple(job.log.notes))))
            run_here_or_on_worker(rows, partial(write_report, folder, detector, DistributedRows))
    timings = dict(job.timer.seconds) | {"total": time.time() - job.log.started_at}
    writer.finish(replace(run, notes=tuple(job.log.notes), timings=timings))


def _metrics(job: JobContext, rows: int) -> tuple[Json, ...]:
    """Compare each scored set with the ID test set, if the folder has one."""
    writer = job.writer
    counts = {name: record.scored for name, record in writer.manifest.scored.items()}
    if ID_TEST not in counts:
        return ()
    metrics = run_here_or_on_worker(
        rows, partial(compare_sets, writer.layout, counts, writer.manifest.run.metrics or ())
    )
    writer.write_metrics(pa.Table.from_pylist(metrics, METRICS_TABLE))
    return tuple(metrics)


def _advice_to_adapt(job: JobContext, detector: Detector) -> str | None:
    """Suggest --adapt for this job's abnormal sets, if it is off and the detector can use it."""
    verdicts = {name: job.writer.manifest.scored[name].verdict for name in job.sets if name not in TRUSTED}
    names = [name for name, verdict in verdicts.items() if verdict and verdict.abnormal]
    if job.settings.adapt or not names or detector.reference is None:
        return None
    return (
        f"--adapt would help to find more of the strays in {', '.join(names)}, if they resemble one another. "
        "Add it to the same command; no image is encoded again."
    )


def _save_pictures(job: JobContext) -> None:
    """Save thumbnails of each dated set's most outlying images, since the next day's files may take their place."""
    for result in (job.folder.results[SCORES][name] for name in job.sets):
        if result.record.date and (
            pictures := run_here_or_on_worker(result.record.listed, partial(pictures_to_save, result))
        ):
            job.writer.write_thumbnails(result.record.images, pictures)


def _notes_on_earlier_results(job: JobContext) -> Iterator[str]:
    """Say which of the folder's results this job has left out of date, or under a name that now has other images."""
    for result in job.folder.result_sets:
        one, what = job.sets.get(result.name), "scores" if result.part == SCORES else "findings"
        if one and one.version.source_key != result.record.images.source_key:
            yield f"The {what} of the set {result.name} are still those of {result.record.source}."
    try:
        yield from out_of_date(job.folder, job.folder.result_sets)
    except InputError as error:  # a damaged file of decisions must not undo a job that did not need it
        yield f"{error}."
