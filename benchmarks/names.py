"""Measures what class names add to `fused`'s AUROC on the benchmarks of `suites.py`, also when they are bad ones."""

import argparse
import csv
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.left_out import left_out, mean, show
from benchmarks.suites import priors_of, suites
from gric_ray.detection.evaluation.metrics import separation

GRID = {
    "fitting.text_match.NAMES_RAMP": ((0.1, 0.5), (0.3, 0.7), (0.5, 0.9)),
    "fitting.text_match.LEXICON_RAMP": ((0.0, 0.01), (0.5, 0.8), (0.7, 0.9)),
}
NAMINGS = ("names", "shuffled", "meaningless", "half meaningless")


def renamed(suite, classes, naming):
    """Return the benchmark with its own names, with each class given another's, or with codes such as "type q17"."""
    with open(classes, newline="") as file:
        rows = list(csv.DictReader(file))
    if naming == "shuffled":
        order = np.random.default_rng(0).permutation(len(rows))
        rows = [
            rows[other] | {"label": rows[own]["label"]} for own, other in zip(order, np.roll(order, 1), strict=True)
        ]
    for at in range(0, len(rows) * ("meaningless" in naming), 1 + ("half" in naming)):
        rows[at] |= {"name": f"type {chr(97 + at * 7 % 26)}{17 + at}", "superclass": ""}
    with tempfile.NamedTemporaryFile("w", suffix=".csv", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        file.flush()
        return replace(suite, priors=priors_of(file.name, set(suite.trusted.labels)))


def aurocs(suite, inputs):
    detector = suite.fit(inputs=inputs)
    normal, *strays = (
        detector.method_scores(r.features)["fused"] for r in (suite.normal["id_test"], *suite.strays.values())
    )
    return np.array([100 * separation(normal, scores)["auroc"] for scores in strays])


def gains(variants):
    """Yield each pair's AUROC with labels only, and the points that each naming adds to it."""
    for by_naming in variants:
        suite = by_naming["names"]
        plain = aurocs(suite, "labels only")
        added = {naming: aurocs(variant, "names") - plain for naming, variant in by_naming.items()}
        for at, name in enumerate(suite.strays):
            yield {"suite": suite.name, "strays": name, "labels only": plain[at]} | {n: a[at] for n, a in added.items()}


def loss(rows):
    """The mean AUROC with true names counts, and so does the worst loss from any names."""
    return -mean(rows, "labels only") - mean(rows, "names") - min(row[naming] for row in rows for naming in NAMINGS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--left-out", action="store_true", help="also choose the constants with each benchmark left out"
    )
    arguments = parser.parse_args()
    variants = [
        {naming: renamed(suite, arguments.folder / suite.name / "classes.csv", naming) for naming in NAMINGS}
        for suite in suites(arguments.folder)
    ]
    show("AUROC with labels only, and what names add", list(gains(variants)))
    if arguments.left_out:
        show("Constants chosen on the other benchmarks", left_out(GRID, lambda: gains(variants), loss))


if __name__ == "__main__":
    main()
