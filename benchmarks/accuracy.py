"""Measures every detector's AUROC and FPR95 on the benchmarks of `suites.py`. The mean leaves out cifar100."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks.suites import INPUTS, suites
from gric_ray.detection.evaluation.metrics import separation


def on_held_out_classes(benchmarks):
    """Measure `fused` where a quarter of a benchmark's classes are the strays. Its recipe was not tuned on these."""
    tasks = [task for suite in benchmarks for task in suite.with_held_out_classes()]
    for inputs in INPUTS:
        found = []
        for task in tasks:
            detector, sets = task.fit(inputs=inputs), (task.normal["id_test"], *task.strays.values())
            found.append(separation(*(detector.method_scores(rows.features)["fused"] for rows in sets)))
        auroc, fpr95 = (100 * np.array([one[name] for one in found]) for name in ("auroc", "fpr95"))
        quartiles = "{:.0f} to {:.0f}".format(*np.percentile(fpr95, [25, 75]))
        yield {
            "inputs": inputs,
            "tasks": len(tasks),
            "AUROC": auroc.mean(),
            "FPR95": fpr95.mean(),
            "middle half": quartiles,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--detectors", default="all")
    arguments, figures = parser.parse_args(), defaultdict(dict)
    for suite in (every := list(suites(arguments.folder))):
        for inputs in INPUTS:
            detector = suite.fit(inputs=inputs, detectors=arguments.detectors if inputs == "names" else "fused")
            inliers = detector.method_scores(suite.normal["id_test"].features)
            for name, rows in suite.strays.items():
                for method, outliers in detector.method_scores(rows.features).items():
                    found = separation(inliers[method], outliers)
                    row = f"`{method}`" + f", {inputs}" * (inputs != "names")
                    figures[row][name] = 100 * found["auroc"], 100 * found["fpr95"]
    table = []
    for method, pairs in sorted(figures.items(), key=lambda row: "fused" not in row[0]):
        cells = {"mean": np.mean([pair for name, pair in pairs.items() if name != "cifar100"], axis=0)} | pairs
        table.append({"detector": method} | {name: f"{auroc:.1f} / {fpr:.1f}" for name, (auroc, fpr) in cells.items()})
    print(tabulate(table, "keys", "github"), end="\n\n")
    print(tabulate(on_held_out_classes(every), "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
