"""Gives each scored set its flags, q-values, verdict and groups of strays, unless it has them for these rates."""

import functools
from dataclasses import replace
from functools import partial

from gric_ray.data.embeddings.stored import partitions_of
from gric_ray.data.rows import Array
from gric_ray.detection.detector import Detector, Lexicon
from gric_ray.detection.evaluation.metrics import drift
from gric_ray.detection.verdicts.changes import Change
from gric_ray.detection.verdicts.false_discovery import Rule
from gric_ray.detection.verdicts.whole_set import Verdict
from gric_ray.engine.cluster.tasks import parallel_map_for, run_here_or_on_worker
from gric_ray.engine.stages.file_sample import measure_sample, sample_ids
from gric_ray.errors import GricRayError
from gric_ray.io import tables
from gric_ray.jobs.stray_groups import group_strays
from gric_ray.reporting.pictures import paths_of
from gric_ray.results.embeddings import embeddings_of
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.results.layout import SCORES, SEEN_BY_FIT, TRUSTED, FolderLayout
from gric_ray.results.metrics import read_column
from gric_ray.results.records import ScoredRecord, StrayGroup
from gric_ray.results.scores import count_p_values, derive_flags
from gric_ray.results.stray_kinds import remember_kinds
from gric_ray.results.writer import FolderWriter

_MIN_IMAGES_OF_A_KIND = 3


def judge_sets(writer: FolderWriter, detector: Detector, false_discovery_rate: float | None, max_pixels: int) -> None:
    """Judge the sets that need it. A record has no rate while its flags change, so a killed job's are done again."""
    scored, method = writer.manifest.scored, detector.verdict
    rules = {n: Rule(detector.false_alarm_rate, None if n in SEEN_BY_FIT else false_discovery_rate) for n in scored}
    waiting = {name: record for name, record in scored.items() if not _is_judged(name, record, rules[name])}
    if not waiting:
        return
    writer.record_sets({name: replace(record, false_alarm_rate=None) for name, record in waiting.items()})
    for name, record in waiting.items():
        work = partial(_judge, writer.layout, name, record, rules[name], method, detector.calibration[method])
        earlier, record = record.verdict, run_here_or_on_worker(record.scored, work)
        if record.verdict:  # an earlier day's files may be gone by now, so its changes are kept
            changes = (
                earlier.changes if earlier else _changes(writer.folder.results[SCORES][name], detector, max_pixels)
            )
            record = replace(record, verdict=replace(record.verdict, changes=changes))
        waiting[name] = record if name in TRUSTED else _with_groups(writer, name, record, detector)
    writer.record_sets(waiting)


def _is_judged(name: str, record: ScoredRecord, rule: Rule) -> bool:
    rates = record.false_alarm_rate, record.false_discovery_rate
    return bool(name in SEEN_BY_FIT or record.verdict) and rates == (rule.false_alarm_rate, rule.false_discovery_rate)


def _judge(
    layout: FolderLayout, name: str, record: ScoredRecord, rule: Rule, method: str, calibration: Array
) -> ScoredRecord:
    parts, parallel_map = tables.parts(layout.of_set(SCORES, name)), parallel_map_for(record.scored)
    record = replace(record, false_alarm_rate=rule.false_alarm_rate, false_discovery_rate=rule.false_discovery_rate)
    if name in SEEN_BY_FIT:
        return replace(record, flagged=sum(parallel_map(partial(derive_flags, rule, None), parts)))
    counts, unadapted = functools.reduce(
        lambda a, b: (a[0].merge(b[0]), a[1].merge(b[1])),
        parallel_map(partial(count_p_values, method, calibration), parts),
    )
    flagged = sum(parallel_map(partial(derive_flags, rule, counts), parts))
    return replace(
        record,
        flagged=flagged,
        verdict=Verdict.of(unadapted, len(calibration), flagged=flagged, cut=rule.cut(counts)),
        drift=drift(calibration, read_column(layout, name, f"score_{method}"), record.scored),
    )


def _changes(result: ResultSet, detector: Detector, max_pixels: int) -> tuple[Change, ...]:
    """Compare a sample of a set's files with the trusted ones. That takes images on both sides."""
    if detector.trusted_files is None:
        return ()
    rows = result.record.listed
    paths = run_here_or_on_worker(rows, lambda: paths_of(result, sample_ids(result)))
    sample = measure_sample(result.images, paths, rows, max_pixels)
    return sample.changes_since(detector.trusted_files) if sample else ()


def _with_groups(writer: FolderWriter, name: str, record: ScoredRecord, detector: Detector) -> ScoredRecord:
    """Group a set's flagged images. For a dated set, mark the groups that no earlier day had."""
    found = run_here_or_on_worker(record.scored, partial(_group, writer.folder, name, record.flagged, detector.lexicon))
    if found is None:
        return replace(record, groups=())
    groups, centres = found
    if record.date and record.verdict and detector.reference:
        are_new = remember_kinds(writer, name, record.date, centres, detector.reference.mean) & record.verdict.abnormal
        by_chance = max(record.verdict.expected_false_flags / 2, _MIN_IMAGES_OF_A_KIND - 1)
        groups = tuple(
            replace(g, is_new=bool(new and g.flagged > by_chance)) for g, new in zip(groups, are_new, strict=True)
        )
    return replace(record, groups=groups)


def _group(
    folder: ResultFolder, name: str, flagged: int, lexicon: Lexicon | None
) -> tuple[tuple[StrayGroup, ...], Array] | None:
    result = folder.results[SCORES][name]
    try:
        embeddings = embeddings_of(folder, result)
    except GricRayError:  # an earlier day's embeddings were given by the user, and are gone
        return None
    urls = tables.parts(result.folder)
    if result.images.is_current:
        pieces = [(folder.layout.scores_file(name, at), some) for at, some in enumerate(partitions_of(embeddings))]
    else:  # its embeddings have been regrouped since it was scored
        pieces = [(url, embeddings) for url in urls]
    stored = [piece for piece in pieces if piece[0] in urls]
    return group_strays(stored, "is_ood", flagged, lexicon, parallel_map_for(result.record.listed))
