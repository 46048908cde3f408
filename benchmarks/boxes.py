"""Measures `audit --boxes` on planted faults: each fault's average precision, and how many sound boxes are flagged.

    python -m benchmarks.boxes ../shared/data/cells ../shared/data/raccoons [--seeds 0 1 2] [--keep DIR]

Each data set is in YOLO's form. Every other box counts against a fault, including the source's own mistakes.
"""

import argparse
import csv
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score
from tabulate import tabulate

import gric_ray
from gric_ray.auditing.boxes.findings import EDGES
from gric_ray.auditing.boxes.geometry import iou

PLANTER = Path(__file__).parents[2] / "shared/tools/make_dirty_boxes.py"
HIT_IOU = 0.3


def corners(row):
    return np.array([[float(row[edge]) for edge in EDGES]])


def measure(rows, truth):
    """Return average precisions and shares, in percent."""
    planted = {(row["image"], int(row["line"])): row["fault"] for row in truth if row["line"]}
    given = [row | {"truth": planted.get((row["id"], row["box"]))} for row in rows if row["box"]]
    lost = {row["image"]: corners(row) for row in truth if row["fault"] == "missing"}
    proposed, count = sorted((row for row in rows if not row["box"]), key=lambda row: -row["missing_score"]), len(lost)
    for row in proposed:
        is_hit = row["id"] in lost and iou(corners(row), lost[row["id"]])[0, 0] >= HIT_IOU
        row["truth"] = "missing" if is_hit and lost.pop(row["id"]) is not None else None
    hits = np.array([bool(row["truth"]) for row in proposed])
    figures = {"missing AP": (hits * hits.cumsum() / np.arange(1, len(hits) + 1)).sum() / count}
    for fault in ("spurious", "wrong_label", "misplaced"):
        if any(is_planted := [row["truth"] == fault for row in given]):
            figures[f"{fault} AP"] = average_precision_score(is_planted, [row[f"{fault}_score"] for row in given])
    figures["doubled found"] = np.mean(["doubled" in row["faults"] for row in given if row["truth"] == "doubled"])
    figures["planted flagged"] = sum(bool(row["truth"] and row["faults"]) for row in given + proposed) / len(truth)
    figures["untouched flagged"] = np.mean([bool(row["faults"]) for row in given if not row["truth"]])
    return {name: 100 * value for name, value in figures.items()}


def audit_with_faults(source, seed, work):
    """Plant faults and audit them. Only the labels change between seeds, so the images are encoded once."""
    dirty, data = work / f"{source.name}-{seed}", work / source.name
    shutil.rmtree(dirty, ignore_errors=True)
    subprocess.run([sys.executable, PLANTER, source, dirty, str(seed)], check=True)
    shutil.copytree(dirty / "data", data, dirs_exist_ok=True)
    result = gric_ray.audit(data, out=work / f"{source.name}-result", settings=gric_ray.Settings(boxes=True))
    with open(dirty / "truth.csv", newline="") as file:
        return measure(result.boxes().to_pylist(), list(csv.DictReader(file)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder for the data and results, to review them afterwards")
    arguments, table = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for source in arguments.sources:
            runs = [audit_with_faults(source, seed, arguments.keep or Path(scratch)) for seed in arguments.seeds]
            means = {name: np.mean([run[name] for run in runs]) for name in runs[0]}
            table.append({"data set": source.name} | means | {"at most": max(r["untouched flagged"] for r in runs)})
    print(tabulate(table, "keys", floatfmt=".1f"))


if __name__ == "__main__":
    main()
