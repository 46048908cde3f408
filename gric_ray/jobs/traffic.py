"""Turns a service's journal into dated sets with verdicts, which `history`, `review` and `fit --decisions` can read."""

import time
from collections.abc import Sequence
from dataclasses import asdict

from gric_ray.detection.detector import Detector
from gric_ray.engine.cluster.tasks import in_this_process
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.io.parallel import serially
from gric_ray.jobs.verdicts import judge_sets
from gric_ray.jobs.versions import installed_versions
from gric_ray.results.folder import ResultFolder
from gric_ray.results.history import holds_fit
from gric_ray.results.layout import FolderLayout
from gric_ray.results.manifest import DetectorSummary, RunRecord
from gric_ray.results.traffic.days import ServedDay, by_day
from gric_ray.results.traffic.journal import Journal, read_entries, waiting_files
from gric_ray.results.writer import FolderWriter
from gric_ray.settings import Settings


def require_no_fit(folder: ResultFolder) -> None:
    """Refuse to log into a folder where a detector was fitted, as the served detector would take that one's place."""
    if folder.manifest.fitted_with:
        raise InputError(f"a detector was fitted in {folder.root}; give the service's log a folder of its own")


def publish(root: str) -> None:
    """Move everything in the folder's journal to its day's set.

    It holds the folder only meanwhile, so jobs can use it in between. If it is killed, the next call finishes the work.
    """
    if not waiting_files(FolderLayout(root)):
        return
    with FolderWriter.open(root) as writer, in_this_process():
        require_no_fit(writer.folder)
        waiting, present_fit = waiting_files(writer.layout), writer.manifest.detector
        # The present detector's answers come first, because those of another move its sets to history/.
        for journal in sorted(waiting, key=lambda journal: journal.fit != present_fit):
            _publish(writer, journal, waiting[journal])


def _publish(writer: FolderWriter, journal: Journal, urls: Sequence[str]) -> None:
    started, detector, days = time.time(), journal.detector(), dict[str, ServedDay]()
    _switch_to(detector, writer)
    for rows in read_entries(urls):
        for date, some in by_day(rows):
            days[date] = days.get(date) or ServedDay.open(writer, date)
            days[date].add(some)
    records = {day.images.set: day.derive_scores() for day in days.values()}
    writer.record_sets(records)
    judge_sets(writer, detector, writer.manifest.false_discovery_rate, Settings.max_pixels)
    run = RunRecord(
        versions=installed_versions(),
        settings=asdict(Settings()),
        encoder=detector.encoder,
        latest=tuple(records),
        started_at=started,
        detector_from=journal.detector_from(),
        metrics=writer.manifest.run.metrics,
        detector=DetectorSummary.of(detector),
        timings={"total": time.time() - started},
    )
    writer.finish(run)
    list(files.map_requests(journal.folder, files.remove, urls))


def _switch_to(detector: Detector, writer: FolderWriter) -> None:
    """Make this the folder's detector, unless it is already. The scores of another fit move to history/."""
    summary = writer.manifest.run.detector
    if not (summary and summary.false_alarm_rate == detector.false_alarm_rate and holds_fit(writer.folder, detector)):
        writer.replace_scores({}, detector, None, serially)
