"""Measures the audit on faults that nobody planted. Rates are in percent.

`duplicates` takes a folder with images/ and a pairs.csv of known copies. `labels` takes one with images/ and a
truth.csv of confirmed wrong labels. `untouched` counts what is grouped in folders of images that have no known copies.
The audits are kept under --out, so a second run encodes nothing.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score
from tabulate import tabulate

import gric_ray

GROUPS = ("duplicate_group", "scene_group")


def audited(images, out, model):
    result = gric_ray.audit(images, out=out, settings=gric_ray.Settings(model=model))
    return result, {row["id"]: row for row in result.findings().to_pylist()}


def rows_of(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def duplicates(folder, out, model):
    found, pairs = audited(folder / "images", out, model)[1], rows_of(folder / "pairs.csv")
    listed = {pair[end] for pair in pairs for end in "ab"}
    for column in GROUPS:
        group = {id_: row[column] for id_, row in found.items() if row[column]}
        unlisted = sorted(group.keys() - listed, key=group.get)
        yield {
            "column": column,
            "pairs grouped": 100 * np.mean([group.get(pair["a"], 0) == group.get(pair["b"], 1) for pair in pairs]),
            "largest group": max(Counter(group.values()).values()),
            "grouped but in no pair": " ".join(unlisted),
        }


def labels(folder, out, model):
    (result, found), truth = audited(folder / "images", out, model), rows_of(folder / "truth.csv")
    is_wrong = np.array([row["wrong"] == "True" for row in truth])
    scores, flags = (np.array([found[row["id"]][name] for row in truth]) for name in ("label_score", "is_wrong_label"))
    report = result.run["audits"]["data"]["label_report"]
    yield {
        "labels predicted": 100 * report["accuracy"],
        "AUROC": 100 * roc_auc_score(is_wrong, scores),
        "wrong": is_wrong.sum(),
        "estimated": "{wrong_estimate} to {wrong_estimate_high}".format(**report),
        "flagged": flags.sum(),
        "flagged and wrong": (flags & is_wrong).sum(),
    }


def untouched(folder, out, model):
    found = audited(folder, out, model)[1].values()
    yield {f"in a {column}": 100 * np.mean([bool(row[column]) for row in found]) for column in GROUPS}


if __name__ == "__main__":
    measures = {"duplicates": duplicates, "labels": labels, "untouched": untouched}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=measures)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model")
    arguments = parser.parse_args()
    rows = measures[arguments.kind](arguments.folder, arguments.out, arguments.model)
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))
