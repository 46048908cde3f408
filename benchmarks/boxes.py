"""Measures `audit --boxes` on planted faults: each fault's average precision, and how many sound boxes are flagged.

    python -m benchmarks.boxes ../shared/data/cells ../shared/data/raccoons [--strays PHOTOS] [--keep DIR]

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
from PIL import Image, ImageDraw
from sklearn.metrics import average_precision_score
from tabulate import tabulate

import gric_ray
from gric_ray.auditing.boxes.findings import EDGES, SUGGESTED_EDGES
from gric_ray.auditing.boxes.geometry import iou

PLANTER = Path(__file__).parents[2] / "shared/tools/make_dirty_boxes.py"
HIT_IOU, STRAYS = 0.3, 5


def corners(row, edges=EDGES):
    return np.array([[float(row[edge]) for edge in edges]])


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
    for fault in ("spurious", "wrong_label", "misplaced", "stray"):
        if any(is_planted := [row["truth"] == fault for row in given]):
            figures[f"{fault} AP"] = average_precision_score(is_planted, [row[f"{fault}_score"] for row in given])
    places = {row["image"]: corners(row) for row in truth if row["fault"] in ("missing", "misplaced")}
    mended = [(row["id"], corners(row)) for row in proposed if row["truth"] and row["faults"]]
    mended += [
        (row["id"], corners(row, SUGGESTED_EDGES))
        for row in given
        if row["truth"] == "misplaced" and "misplaced" in row["faults"]
    ]
    figures["suggestions' IoU"] = np.median([iou(box, places[id_]) for id_, box in mended])
    figures["doubled found"] = np.mean(["doubled" in row["faults"] for row in given if row["truth"] == "doubled"])
    if strays := [bool(row["faults"]) for row in given if row["truth"] == "stray"]:
        figures["strays flagged"] = np.mean(strays)
    figures["planted flagged"] = sum(bool(row["truth"] and row["faults"]) for row in given + proposed) / len(truth)
    figures["untouched flagged"] = np.mean([bool(row["faults"]) for row in given if not row["truth"]])
    return {name: 100 * value for name, value in figures.items()}


def plant_strays(data, truth, photos, seed):
    """Paste a photo of another kind, as an oval, over the largest box of some images that have no other fault."""
    random, taken = np.random.default_rng(seed), {row["image"] for row in truth}
    free = [path for path in sorted(data.glob("images/*.jpg")) if f"images/{path.name}" not in taken]
    for path in random.choice(free, STRAYS, replace=False):
        boxes, image = np.loadtxt(data / f"labels/{path.stem}.txt", ndmin=2)[:, 1:], Image.open(path).convert("RGB")
        x, y, width, height = boxes[line := boxes[:, 2:].prod(axis=1).argmax()] * (image.size * 2)
        size = round(width), round(height)
        ImageDraw.Draw(mask := Image.new("L", size)).ellipse((0, 0, *size), 255)
        photo = Image.open(random.choice(sorted(photos.rglob("*.jpg")))).resize(size)
        image.paste(photo, (round(x - width / 2), round(y - height / 2)), mask)
        image.save(path, quality=90)
        yield {"image": f"images/{path.name}", "line": line + 1, "fault": "stray"}


def audit_with_faults(source, seed, work, strays):
    """Plant faults and audit them. Only the labels change between seeds, so the images are encoded once."""
    dirty, data = work / f"{source.name}-{seed}", work / source.name
    shutil.rmtree(dirty, ignore_errors=True)
    subprocess.run([sys.executable, PLANTER, source, dirty, str(seed)], check=True)
    shutil.copytree(dirty / "data", data, dirs_exist_ok=True)
    with open(dirty / "truth.csv", newline="") as file:
        truth = list(csv.DictReader(file))
    truth += list(plant_strays(data, truth, strays, seed)) if strays else []
    result = gric_ray.audit(data, out=work / f"{source.name}-result", settings=gric_ray.Settings(boxes=True))
    return measure(result.boxes().to_pylist(), truth)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--strays", type=Path, help="a folder of photos to paste over a few boxes")
    parser.add_argument("--keep", type=Path, help="a folder for the data and results, to review them afterwards")
    arguments, table = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for source in arguments.sources:
            work = arguments.keep or Path(scratch)
            runs = [audit_with_faults(source, seed, work, arguments.strays) for seed in arguments.seeds]
            means = {name: np.mean([run[name] for run in runs]) for name in runs[0]}
            table.append({"data set": source.name} | means | {"at most": max(r["untouched flagged"] for r in runs)})
    print(tabulate(table, "keys", floatfmt=".1f"))


if __name__ == "__main__":
    main()
