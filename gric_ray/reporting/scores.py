"""Picks what the report shows of scores. Everything it keeps is bounded, whatever the size of the run."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import Array, Batch, Rows
from gric_ray.detection.detector import Detector
from gric_ray.detection.fitting.calibration import achieved_rate, threshold
from gric_ray.detection.verdicts.sets import LEVEL
from gric_ray.errors import GricRayError
from gric_ray.reporting import heat, pictures, plots, similarity
from gric_ray.results.finished import embeddings_of, trusted_set
from gric_ray.results.folder import CALIBRATION, ID, ID_TEST, Output, Record
from gric_ray.results.history import verdicts_of
from gric_ray.results.images import Images
from gric_ray.results.metrics import read_column

DETAILED_SETS = 8

_OUTLYING, _BORDERLINE, _CURVES = 12, 6, 6
_CLASSES, _DAYS = 12, 14
_PLOTTED_SCORES = 100_000
_COLUMNS = ["id", "label", "predicted_label", "ood_score", "p_value", "is_ood"]

Card = dict[str, Any]


@dataclass
class Section:
    name: str
    record: dict[str, Any]
    outlying: list[Card] = field(default_factory=list)
    borderline: list[Card] = field(default_factory=list)
    groups: list[dict[str, Any]] = field(default_factory=list)
    pictures: dict[str, str] = field(default_factory=dict)
    histogram: str | None = None
    roc: str | None = None

    @property
    def cards(self) -> list[Card]:
        return self.outlying + self.borderline


def gather_scores(
    output: Output, run: dict[str, Any], detector: Detector, reader: Callable[[EmbeddingFiles], Rows]
) -> dict[str, Any]:
    """The template's variables. The sets with the largest flagged share get a section each, and so does `id`.

    Of dated sets only the latest do, so that a report costs the same on any day.
    """
    records = {name: record for name, record in run["sets"].items() if "scored" in record}
    calibration = detector.calibration[detector.verdict]
    cut = threshold(calibration, detector.false_alarm_rate)
    checked = [name for name in records if name not in (ID, CALIBRATION)]
    checked.sort(key=lambda name: (name == ID_TEST, -records[name]["flagged"] / records[name]["scored"]))
    dated = sorted((name for name in checked if records[name].get("date")), key=lambda n: records[n]["date"])[::-1]
    latest = [name for name in dated if name in run["latest"]] or dated[:1]
    undated = [name for name in checked if not records[name].get("date")]
    checked = [*dict.fromkeys([*latest, *dated[:_DAYS]]), *undated]
    detailed = (*[*latest, *undated][:DETAILED_SETS], *records.keys() & {ID})
    sections = [Section(name, records[name], groups=records[name].get("groups", [])) for name in detailed]

    missing, queries = [], []
    for section in sections:
        _choose_images(output, section, cut)
        try:
            ids = frozenset(card["id"] for card in section.cards)
            rows = reader(replace(embeddings_of(output, section.name, section.record), only_ids=ids))
            found = similarity.fetch(rows, ids)
        except GricRayError as error:
            missing.append(f"The set {section.name} has no neighbours: {error}.")
        else:
            queries.append((section, found))
        shown = [card["id"] for card in section.cards] + [i for g in section.groups for i in g["examples"]]
        paints = heat.painters(output, detector, section.name, shown)
        section.pictures = _pictures(output, section.name, section.record, shown, paints)
        if section.name != ID:
            scores = _sample(output, run, section.name, f"score_{detector.verdict}")
            section.histogram = plots.histogram(scores, calibration, cut)
            section.roc = _roc(output, run, section.name)
    try:
        trusted_pictures = _add_neighbours(output, run, queries, reader)
    except GricRayError as error:
        missing.append(f"Nearest trusted images are not shown: {error}.")
        trusted_pictures = {}

    metrics: dict[str, dict[str, Any]] = {}
    for row in run["metrics"]:
        if row["set"] in checked:
            metrics.setdefault(row["detector"], {})[row["set"]] = row
    days = [day for day in verdicts_of(output, run) if day["date"]] if dated else []
    return {
        "overview": {name: records[name] for name in (*checked, *(n for n in (CALIBRATION, ID) if n in records))},
        "sections": sections,
        "chance": achieved_rate(len(calibration), detector.false_alarm_rate),
        "level": LEVEL,
        "classes": _classes(detector),
        "trusted_pictures": trusted_pictures,
        "metrics": metrics,
        "trend": plots.trend(days) if len(days) > 1 else None,
        "new_kinds": [day for day in days if day["new_kinds"]][::-1][:_DAYS],
        "notes": [*run["notes"], *missing],
        "spectrum": plots.spectrum(detector.mask),
    }


def _choose_images(output: Output, section: Section, cut: float) -> None:
    best: dict[str, pa.Table] = {}

    def keep_least(purpose: str, table: pa.Table, key: Any, count: int) -> None:
        rows = pa.concat_tables([table.append_column("key", key), *([best[purpose]] if purpose in best else [])])
        best[purpose] = rows.sort_by([("key", "ascending"), ("id", "ascending")])[:count].combine_chunks()

    for table in output.scores(section.name, _COLUMNS):
        keep_least("outlying", table, pc.negate(table["ood_score"]), _OUTLYING)
        for name, flags, sign in (("last flagged", table["is_ood"], 1), ("first kept", pc.invert(table["is_ood"]), -1)):
            some = table.filter(flags)
            keep_least(name, some, pc.multiply(some["ood_score"], sign), _BORDERLINE // 2)
    section.outlying = best["outlying"].to_pylist()
    if np.isfinite(cut) and section.name != ID:
        section.borderline = best["last flagged"].to_pylist()[::-1] + best["first kept"].to_pylist()


def _add_neighbours(
    output: Output, run: dict[str, Any], queries: list[tuple[Section, Batch]], reader: Callable[[EmbeddingFiles], Rows]
) -> dict[str, str]:
    """Gives each card its nearest trusted image, and returns the pictures of those."""
    output, record = trusted_set(output, run)
    if not queries:
        return {}
    asked = Batch.concatenate([batch for _, batch in queries])
    own_ids = np.concatenate([b.ids if s.name == ID else np.full(len(b), None) for s, b in queries])
    answers = similarity.nearest(reader(embeddings_of(output, ID, record)), asked.features, own_ids)
    neighbours = dict(zip(((s.name, id_) for s, batch in queries for id_ in batch.ids), answers, strict=True))
    for section, _ in queries:
        for card in section.cards:
            card["nearest"] = neighbours.get((section.name, card["id"]))
    return _pictures(output, ID, record, set(filter(None, answers)), {})


def _classes(detector: Detector) -> list[tuple[str, int, int]]:
    """Label, images and false alarms of the classes with the most false alarms beyond their share."""
    rows = [(label, *counts) for label, counts in detector.false_alarms_by_class().items()]
    return sorted(rows, key=lambda row: detector.false_alarm_rate * row[1] - row[2])[:_CLASSES]


def _sample(output: Output, run: dict[str, Any], name: str, column: str) -> Array:
    """Evenly spaced scores from every file, enough for a chart."""
    step = math.ceil(run["sets"][name]["scored"] / _PLOTTED_SCORES)
    return np.concatenate([scores[::step].copy() for scores in read_column(output, name, column)])


def _roc(output: Output, run: dict[str, Any], name: str) -> str | None:
    detectors = [row["detector"] for row in run["metrics"] if row["set"] == name][:_CURVES]
    curves = {
        d: (_sample(output, run, ID_TEST, f"score_{d}"), _sample(output, run, name, f"score_{d}")) for d in detectors
    }
    return plots.roc(curves) if curves else None


def _pictures(
    output: Output, name: str, record: Record, ids: Collection[str], painters: dict[str, pictures.Painter]
) -> dict[str, str]:
    paths = pictures.paths_of(output.folder("scores", name), record, ids)
    return pictures.thumbnails(Images.of(output, name, record), paths, painters)
