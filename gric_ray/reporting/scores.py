"""Picks what the report shows of scores. Everything it keeps is bounded, whatever the size of the run."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import Array, Batch, Rows
from gric_ray.detection.detector import Detector
from gric_ray.detection.fitting.calibration import achieved_rate, threshold
from gric_ray.detection.verdicts.whole_set import LEVEL
from gric_ray.errors import GricRayError
from gric_ray.reporting import heat, pictures, plots, similarity
from gric_ray.results.embeddings import embeddings_of, trusted_set
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.results.layout import CALIBRATION, ID, ID_TEST, SCORES
from gric_ray.results.metrics import read_column
from gric_ray.results.records import Json, ScoredRecord, StrayGroup

DETAILED_SETS = 8

_OUTLYING, _BORDERLINE, _CURVES = 12, 6, 6
_CLASSES, _DAYS = 12, 14
_PLOTTED_SCORES = 100_000
_COLUMNS = ["id", "label", "predicted_label", "ood_score", "p_value", "is_ood"]

Card = dict[str, Any]


@dataclass
class Section:
    """What the report shows of one set in detail."""

    name: str
    record: ScoredRecord
    groups: tuple[StrayGroup, ...]
    outlying: list[Card] = field(default_factory=list)
    borderline: list[Card] = field(default_factory=list)
    pictures: dict[str, str] = field(default_factory=dict)
    histogram: str | None = None
    roc: str | None = None

    @property
    def cards(self) -> list[Card]:
        return self.outlying + self.borderline


def gather_scores(folder: ResultFolder, detector: Detector, reader: Callable[[EmbeddingFiles], Rows]) -> dict[str, Any]:
    """Return the variables of the scores' template."""
    manifest, calibration = folder.manifest, detector.calibration[detector.verdict]
    records, cut = manifest.scored, threshold(calibration, detector.false_alarm_rate)
    checked, detailed = _choose_sets(records, manifest.run.latest)
    sections = [Section(name, records[name], records[name].groups or ()) for name in detailed]

    missing, queries = [], []
    for section in sections:
        result = folder.results[SCORES][section.name]
        _choose_images(result, section, cut)
        try:
            ids = frozenset(card["id"] for card in section.cards)
            queries.append(
                (section, similarity.fetch(reader(replace(embeddings_of(folder, result), only_ids=ids)), ids))
            )
        except GricRayError as error:
            missing.append(f"The set {section.name} has no neighbours: {error}.")
        shown = [card["id"] for card in section.cards] + [id_ for group in section.groups for id_ in group.examples]
        section.pictures = pictures.thumbnails(result, shown, heat.painters(result, folder.layout, detector, shown))
        if section.name != ID:
            scores = _sample(folder, section.name, f"score_{detector.verdict}")
            section.histogram, section.roc = plots.histogram(scores, calibration, cut), _roc(folder, section.name)
    try:
        trusted_pictures = _add_neighbours(folder, queries, reader)
    except GricRayError as error:
        missing.append(f"Nearest trusted images are not shown: {error}.")
        trusted_pictures = {}

    metrics: dict[str, dict[str, Json]] = {}
    for row in manifest.run.metrics or ():
        if row["set"] in checked:
            metrics.setdefault(row["detector"], {})[row["set"]] = row
    days = [day for day in manifest.daily_verdicts if day.date] if any(r.date for r in records.values()) else []
    return {
        "overview": {name: records[name] for name in (*checked, *(n for n in (CALIBRATION, ID) if n in records))},
        "sections": sections,
        "chance": achieved_rate(len(calibration), detector.false_alarm_rate),
        "level": LEVEL,
        "classes": _classes(detector),
        "trusted_pictures": trusted_pictures,
        "metrics": metrics,
        "trend": plots.trend(days) if len(days) > 1 else None,
        "new_kinds": [day for day in days if day.new_kinds][::-1][:_DAYS],
        "notes": [*manifest.run.notes, *missing],
        "spectrum": plots.spectrum(detector.mask),
    }


def _choose_sets(records: Mapping[str, ScoredRecord], latest_job: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the checked sets for the overview, and the sets that get a section: the most flagged ones, and `id`.

    Of dated sets only the latest get one, so that a report costs the same on any day.
    """
    checked = [name for name in records if name not in (ID, CALIBRATION)]
    checked.sort(key=lambda name: (name == ID_TEST, -records[name].flagged / records[name].scored))
    dated = sorted((name for name in checked if records[name].date), key=lambda name: str(records[name].date))[::-1]
    latest = [name for name in dated if name in latest_job] or dated[:1]
    undated = [name for name in checked if not records[name].date]
    detailed = [*[*latest, *undated][:DETAILED_SETS], *records.keys() & {ID}]
    return [*dict.fromkeys([*latest, *dated[:_DAYS]]), *undated], detailed


def _choose_images(result: ResultSet, section: Section, cut: float) -> None:
    """Give a section its most outlying images, and those nearest to the threshold."""
    best: dict[str, pa.Table] = {}

    def keep_least(purpose: str, table: pa.Table, key: Any, count: int) -> None:
        rows = pa.concat_tables([table.append_column("key", key), *([best[purpose]] if purpose in best else [])])
        best[purpose] = rows.sort_by([("key", "ascending"), ("id", "ascending")])[:count].combine_chunks()

    for table in result.tables(_COLUMNS):
        keep_least("outlying", table, pc.negate(table["ood_score"]), _OUTLYING)
        for name, flags, sign in (("last flagged", table["is_ood"], 1), ("first kept", pc.invert(table["is_ood"]), -1)):
            some = table.filter(flags)
            keep_least(name, some, pc.multiply(some["ood_score"], sign), _BORDERLINE // 2)
    section.outlying = best["outlying"].to_pylist()
    if np.isfinite(cut) and section.name != ID:
        section.borderline = best["last flagged"].to_pylist()[::-1] + best["first kept"].to_pylist()


def _add_neighbours(
    folder: ResultFolder, queries: list[tuple[Section, Batch]], reader: Callable[[EmbeddingFiles], Rows]
) -> dict[str, str]:
    """Give each card its nearest trusted image, and return the pictures of those."""
    holder, trusted = trusted_set(folder)
    if not queries:
        return {}
    asked = Batch.concatenate([batch for _, batch in queries])
    own_ids = np.concatenate([b.ids if s.name == ID else np.full(len(b), None) for s, b in queries])
    answers = similarity.nearest(reader(embeddings_of(holder, trusted)), asked.features, own_ids)
    neighbours = dict(zip(((s.name, id_) for s, batch in queries for id_ in batch.ids), answers, strict=True))
    for section, _ in queries:
        for card in section.cards:
            card["nearest"] = neighbours.get((section.name, card["id"]))
    return pictures.thumbnails(trusted, set(filter(None, answers)))


def _classes(detector: Detector) -> list[tuple[str, int, int]]:
    """Return the label, images and false alarms of the classes with the most false alarms beyond their share."""
    rows = [(label, *counts) for label, counts in detector.false_alarms_by_class().items()]
    return sorted(rows, key=lambda row: detector.false_alarm_rate * row[1] - row[2])[:_CLASSES]


def _sample(folder: ResultFolder, name: str, column: str) -> Array:
    """Take evenly spaced scores from every file, enough for a chart."""
    step = math.ceil(folder.manifest.scored[name].scored / _PLOTTED_SCORES)
    return np.concatenate([scores[::step].copy() for scores in read_column(folder.layout, name, column)])


def _roc(folder: ResultFolder, name: str) -> str | None:
    detectors = [row["detector"] for row in folder.manifest.run.metrics or () if row["set"] == name][:_CURVES]
    curves = {d: (_sample(folder, ID_TEST, f"score_{d}"), _sample(folder, name, f"score_{d}")) for d in detectors}
    return plots.roc(curves) if curves else None
