"""Builds the table of a box audit: a row for each given and each proposed box, with its faults and their remedy."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from gric_ray.auditing.boxes.geometry import GeometricFault, geometric_faults, overlaps_any
from gric_ray.auditing.boxes.thresholds import MISSING_THRESHOLD
from gric_ray.data.boxes import Corners, LabelledBox
from gric_ray.data.rows import Array
from gric_ray.io import tables

Row = dict[str, Any]

FAULTS = {
    "missing": "Objects with no box",
    "wrong_label": "Boxes of the wrong class",
    "misplaced": "Misplaced boxes",
    "spurious": "Boxes on nothing",
    "stray": "Objects unlike any class",
    "doubled": "Doubled boxes",
    "empty": "Empty boxes",
    "outside": "Boxes outside the image",
    "wrong_unit": "Boxes in the wrong unit",
}
SCORED_FAULTS = ("missing", "wrong_label", "misplaced", "spurious", "stray")
ADD, CHANGE, REMOVE = "add", "change", "remove"
EDGES = ("x0", "y0", "x1", "y1")
SUGGESTED_EDGES = tuple(f"suggested_{edge}" for edge in EDGES)
PROPOSED = "new-"  # starts the key of a box that the annotations do not have
_TAKEN_IOU = 0.4

BOX_FINDINGS = pa.schema(
    {"id": pa.string(), "box": pa.int32(), "label": pa.string(), "suggested_label": pa.string()}
    | dict.fromkeys(EDGES, pa.float64())
    | {"faults": pa.list_(pa.string())}
    | {f"{fault}_score": pa.float64() for fault in SCORED_FAULTS}
    | {"suggested_action": pa.string()}
    | dict.fromkeys(SUGGESTED_EDGES, pa.float64())
    | {"is_crowd": pa.bool_(), "box_key": pa.string()}
)


def box_keys(boxes: Sequence[LabelledBox]) -> list[str]:
    """Identify an image's boxes by their class and place, so that a key outlives changes to the other boxes."""
    seen, keys = Counter[object](), []
    for box in boxes:
        identity = box.label, box.corners and tuple(f"{share:.5f}" for share in box.corners)
        keys.append("box-" + tables.digest_of([identity, seen[identity]])[:12])
        seen[identity] += 1
    return keys


def corners_in(row: Mapping[str, Any], edges: Sequence[str] = EDGES) -> Corners | None:
    left, top, right, bottom = (row[edge] for edge in edges)
    return None if left is None else (left, top, right, bottom)


def severity(row: Mapping[str, Any]) -> float:
    """Rank suspects by their worst fault's score. Faults of geometry are certain."""
    return max((row.get(f"{fault}_score", 1.0) for fault in row["faults"]), default=0.0)


def reason_for(row: Mapping[str, Any]) -> str:
    """Say in words what is wrong with a box."""
    phrases = {
        "missing": f"looks like {row['suggested_label']}, and has no box",
        "wrong_label": f"looks like {row['suggested_label']}, not {row['label']}",
        "misplaced": "does not fit its object",
        "spurious": "seems to hold no object",
        "stray": "unlike the objects of every class",
        "doubled": "repeats another box",
        "empty": "was never drawn" if row["x0"] is None else "has no area",
        "outside": "reaches outside the image",
        "wrong_unit": "its coordinates are in the wrong unit",
    }
    return "; ".join(phrases[fault] for fault in row["faults"])


def findings_of(
    id_: str,
    boxes: Sequence[LabelledBox],
    scored: Sequence[Row],
    classes: Sequence[str],
    thresholds: Mapping[str, Array],
) -> Iterator[Row]:
    """Yield one image's rows. `scored` has the scores of its boxes, with 0 as the `box` of a proposed one."""
    by_number, taken = {scores["box"]: scores for scores in scored}, []
    for number, (box, key, fault) in enumerate(zip(boxes, box_keys(boxes), geometric_faults(boxes), strict=True), 1):
        row = _row(id_, key, box.corners) | {"box": number, "label": box.label, "is_crowd": box.is_crowd}
        scores, faults = by_number.get(number, {}), list(fault.faults)
        if scores:
            row |= {f"{name}_score": scores[name] for name in thresholds}
            row["suggested_label"] = classes[scores["best"]] or None
            faults += _pixel_faults(scores, thresholds)
        if "misplaced" in faults:
            taken.append(scores["refined"])
        yield row | {"faults": faults} | _remedy(faults, fault, scores)
    # The object that a misplaced box should move to does not lack a box.
    for scores in (one for one in scored if not (one["box"] or overlaps_any(one["corners"], taken, _TAKEN_IOU))):
        row = _row(
            id_, PROPOSED + tables.digest_of([f"{edge:.3f}" for edge in scores["corners"]])[:12], scores["corners"]
        )
        row |= {"suggested_label": classes[scores["best"]] or None}
        row |= {"missing_score": scores["missing"], "stray_score": scores["stray"]}
        is_missing = scores["missing"] > MISSING_THRESHOLD
        faults = ["missing", *["stray"] * bool(scores["stray"] > thresholds["stray"][scores["best"]])] * is_missing
        yield row | {"faults": faults, "suggested_action": ADD if is_missing else None}


def _row(id_: str, key: str, corners: Corners | None) -> Row:
    scores = {f"{fault}_score": 0.0 for fault in SCORED_FAULTS}
    return {"id": id_, "box_key": key, "is_crowd": False} | scores | dict(zip(EDGES, corners or (), strict=False))


def _pixel_faults(scores: Row, thresholds: Mapping[str, Array]) -> list[str]:
    """Name a box's faults. One on nothing, or on part of an object, also looks novel and of another class."""
    found = [fault for fault, by_class in thresholds.items() if scores[fault] > by_class[scores["class"]]]
    if "misplaced" in found:
        return [fault for fault in found if fault not in ("spurious", "stray")]
    return ["spurious"] if "spurious" in found else found


def _remedy(faults: Sequence[str], geometric: GeometricFault, scores: Row) -> Row:
    if not faults:
        return {}
    if {"spurious", "stray"}.intersection(faults) or (geometric.faults and not geometric.mended):
        return {"suggested_action": REMOVE}
    corners = scores["refined"] if "misplaced" in faults else geometric.mended
    return {"suggested_action": CHANGE} | dict(zip(SUGGESTED_EDGES, corners or (), strict=False))
