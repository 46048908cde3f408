"""Picks what the report shows. Everything it keeps is bounded, whatever the size of the run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.detector import Detector
from gric_ray.embeddings.stored import EmbeddingFiles
from gric_ray.errors import GricRayError
from gric_ray.evaluation.comparison import read_column
from gric_ray.files import tables
from gric_ray.fitting.calibration import achieved_rate, threshold
from gric_ray.fitting.rows import Array, Batch, Rows, draw
from gric_ray.reporting import heat, pictures, plots, similarity
from gric_ray.storage.failures import cause
from gric_ray.storage.finished import embeddings_of
from gric_ray.storage.output import CALIBRATION, ID, ID_TEST, TRUSTED, Output
from gric_ray.verdicts.sets import LEVEL

DETAILED_SETS = 8

_OUTLYING, _BORDERLINE, _A_GROUP, _GROUPED, _CURVES, _FAILURES = 12, 6, 6, 2000, 6, 5
_CLASSES = 12
_PLOTTED_SCORES = 100_000
_COLUMNS = ["id", "label", "predicted_label", "ood_score", "p_value", "is_ood"]

Card = dict[str, Any]


@dataclass
class Section:
    name: str
    record: dict[str, Any]
    outlying: list[Card] = field(default_factory=list)
    borderline: list[Card] = field(default_factory=list)
    groups: list[similarity.Group] = field(default_factory=list)
    pictures: dict[str, str] = field(default_factory=dict)
    histogram: str | None = None
    roc: str | None = None

    @property
    def cards(self) -> list[Card]:
        return self.outlying + self.borderline


def gather_findings(
    output: Output, run: dict[str, Any], detector: Detector, reader: Callable[[EmbeddingFiles], Rows]
) -> dict[str, Any]:
    """The template's variables. The sets with the largest flagged share get a section each, and so does `id`."""
    records = {name: record for name, record in run["sets"].items() if "scored" in record}
    calibration = detector.calibration[detector.verdict]
    cut = threshold(calibration, detector.false_alarm_rate)
    checked = [name for name in records if name not in (ID, CALIBRATION)]
    checked.sort(key=lambda name: (name == ID_TEST, -records[name]["flagged"] / records[name]["scored"]))
    sections = [Section(name, records[name]) for name in (*checked[:DETAILED_SETS], *records.keys() & {ID})]

    missing, queries = [], []
    for section in sections:
        flagged = _choose_images(output, section, cut)
        try:
            ids = frozenset([*flagged, *(card["id"] for card in section.cards)])
            rows = reader(replace(embeddings_of(output, section.name, section.record), only_ids=ids))
            found = similarity.fetch(rows, ids)
        except GricRayError as error:
            missing.append(f"The set {section.name} has no groups or neighbours: {error}.")
        else:
            queries.append((section, found[np.isin(found.ids, [card["id"] for card in section.cards])]))
            if len(grouped := found[np.isin(found.ids, flagged)]):
                section.groups = similarity.groups(grouped, detector.lexicon)
        shown = [card["id"] for card in section.cards] + [i for g in section.groups for i in g.ids[:_A_GROUP]]
        paints = heat.painters(output, detector, section.name, shown)
        section.pictures = pictures.thumbnails(output, section.name, section.record["kind"], shown, paints)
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
        metrics.setdefault(row["detector"], {})[row["set"]] = row
    return {
        "overview": {name: records[name] for name in (*checked, *(n for n in (CALIBRATION, ID) if n in records))},
        "sections": sections,
        "chance": achieved_rate(len(calibration), detector.false_alarm_rate),
        "level": LEVEL,
        "classes": _classes(detector),
        "trusted_pictures": trusted_pictures,
        "metrics": metrics,
        "failures": {name: _failures(output, name) for name, record in records.items() if record["failed"]},
        "notes": [*run["notes"], *missing],
        "pictures_a_group": _A_GROUP,
    }


def _choose_images(output: Output, section: Section, cut: float) -> list[str]:
    """Fills the section's galleries, and returns a fair sample of the flagged ids to group; none of a trusted set."""
    best: dict[str, pa.Table] = {}

    def keep_least(purpose: str, table: pa.Table, key: Any, count: int) -> None:
        rows = pa.concat_tables([table.append_column("key", key), *([best[purpose]] if purpose in best else [])])
        best[purpose] = rows.sort_by([("key", "ascending"), ("id", "ascending")])[:count].combine_chunks()

    for table in output.scores(section.name, _COLUMNS):
        flagged = table[:0] if section.name in TRUSTED else table.filter(table["is_ood"])
        keep_least("outlying", table, pc.negate(table["ood_score"]), _OUTLYING)
        for name, flags, sign in (("last flagged", table["is_ood"], 1), ("first kept", pc.invert(table["is_ood"]), -1)):
            some = table.filter(flags)
            keep_least(name, some, pc.multiply(some["ood_score"], sign), _BORDERLINE // 2)
        keep_least("flagged", flagged, pa.array(draw(flagged["id"].to_pylist())), _GROUPED)
    section.outlying = best["outlying"].to_pylist()
    if np.isfinite(cut) and section.name != ID:
        section.borderline = best["last flagged"].to_pylist()[::-1] + best["first kept"].to_pylist()
    return list(best["flagged"]["id"].to_pylist())


def _add_neighbours(
    output: Output, run: dict[str, Any], queries: list[tuple[Section, Batch]], reader: Callable[[EmbeddingFiles], Rows]
) -> dict[str, str]:
    """Gives each card its nearest trusted image, and returns the pictures of those."""
    if ID not in run["sets"] and run.get("detector_from"):
        output, digest = Output(run["detector_from"]), run["detector"]["fit"]
        run = output.run()
        if run.get("detector", {}).get("fit") != digest:
            raise GricRayError(f"{output.root} now holds another detector")
    if ID not in run["sets"] or not queries:
        raise GricRayError("the folder of the job that fitted the detector is not at hand")
    record = run["sets"][ID]
    asked = Batch.concatenate([batch for _, batch in queries])
    own_ids = np.concatenate([b.ids if s.name == ID else np.full(len(b), None) for s, b in queries])
    answers = similarity.nearest(reader(embeddings_of(output, ID, record)), asked.features, own_ids)
    neighbours = dict(zip(((s.name, id_) for s, batch in queries for id_ in batch.ids), answers, strict=True))
    for section, _ in queries:
        for card in section.cards:
            card["nearest"] = neighbours.get((section.name, card["id"]))
    return pictures.thumbnails(output, ID, record["kind"], set(filter(None, answers)))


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


def _failures(output: Output, name: str) -> dict[str, list[dict[str, str]]]:
    """A few examples of each cause."""
    examples: dict[str, list[dict[str, str]]] = {}
    for table in tables.read_parts(output.folder("errors", name)):
        for row in table.to_pylist():
            examples.setdefault(cause(row["reason"]), []).append(row)
        examples = {why: sorted(rows, key=lambda row: row["id"])[:_FAILURES] for why, rows in examples.items()}
    return examples
