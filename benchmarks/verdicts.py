"""Measures false-alarm rates, set verdicts and --decisions on the benchmarks of `suites.py`, in percent."""

import argparse
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks.suites import read, suites
from gric_ray.data.rows import Batch
from gric_ray.detection.evaluation.metrics import separation
from gric_ray.detection.fitting.feedback import Feedback

DAY = 150


def flagged(detector, rows):
    return 100 * np.mean(detector.score(rows.features)["is_ood"])


def redrawn(suite, count, seed):
    """Split all in-distribution rows at random into `count` trusted rows and the rest."""
    rows = Batch.concatenate([suite.trusted, suite.normal["id_test"]])
    order = np.random.default_rng(seed).permutation(len(rows))
    return rows[order[:count]], rows[order[count:]]


def rate(suite, arguments):
    """Measure the real false-alarm rate over samples of 300 trusted rows. `net sd` excludes the test set's noise."""
    draws = [redrawn(suite, 300, seed) for seed in range(arguments.draws)]
    shares, tested = np.array([flagged(suite.fit(trusted), rest) for trusted, rest in draws]), len(draws[0][1])
    net = np.sqrt(max(shares.var() - shares.mean() * (100 - shares.mean()) / tested, 0))
    yield {"suite": suite.name, "tested": tested, "mean": shares.mean(), "sd": shares.std(), "net sd": net}


def copies(suite, arguments):
    trusted, normal = suite.trusted, suite.normal["id_test"]
    variants = {"plain": trusted, "tripled": Batch.concatenate([trusted] * 3)}
    if arguments.resaved and (path := arguments.resaved / f"embeddings/set={suite.name}").exists():
        variants["re-saved"] = Batch.concatenate([trusted, read(path)])
    yield {"suite": suite.name} | {name: flagged(suite.fit(rows), normal) for name, rows in variants.items()}
    if "id_resaved" in suite.normal:
        variants = {"plain": normal, "re-saved": Batch.concatenate([normal, suite.normal["id_resaved"]])}
        yield {"suite": f"{suite.name}, id_test trusted"} | {
            n: flagged(suite.fit(r), trusted) for n, r in variants.items()
        }


def classes(suite, _):
    """Measure false alarms with one trusted image per class, and in classes that are cut down to three images."""
    trusted, normal, labels = suite.trusted, suite.normal["id_test"], np.unique(suite.trusted.labels)
    place = np.array([np.sum(trusted.labels[:row] == label) for row, label in enumerate(trusted.labels)])
    row = {"suite": suite.name}
    if len(labels) >= 20:
        row["one a class"] = flagged(suite.fit(trusted[place == 0]), normal)
        row["one a class, no names"] = flagged(suite.fit(trusted[place == 0], "labels only"), normal)
    if len(labels) >= 4 and place.max() > 10:
        cuts = [
            (labels[first::4], trusted[(place < 3) | ~np.isin(trusted.labels, labels[first::4])]) for first in range(4)
        ]
        row["rare classes"] = np.mean(
            [flagged(suite.fit(rows), normal[np.isin(normal.labels, rare)]) for rare, rows in cuts]
        )
    yield row


def teach(suite, _):
    """Measure --decisions: give correct feedback on the top 20 of a set with 20% strays, and evaluate on the rest."""
    before, normal = suite.fit(), suite.normal["id_test"].features
    for name, strays in suite.strays.items():
        found = []
        for seed in range(10):
            mixed = np.vstack([normal, np.random.default_rng(seed).permutation(strays.features)[: len(normal) // 4]])
            top, rest = np.split(np.argsort(-before.method_scores(mixed)["fused"]), [20])
            after = suite.fit(feedback=Feedback.of(mixed[top[top >= len(normal)]], mixed[top[top < len(normal)]]))
            inliers, outliers = mixed[rest[rest < len(normal)]], mixed[rest[rest >= len(normal)]]
            scores = [[d.method_scores(x)["fused"] for x in (inliers, outliers)] for d in (before, after)]
            found.append([*(100 * separation(*s)["fpr95"] for s in scores), flagged(after, Batch.of(inliers))])
        yield {"pair": name} | dict(zip(("FPR95", "taught", "normal flagged"), np.mean(found, axis=0), strict=True))


def days(suite, _):
    """Measure set verdicts: five fits each test 20 clean days and 20 with 10% strays, at 20% false-discovery rate."""
    found = {name: [] for name in suite.strays}
    for seed in range(5):
        count = len(suite.trusted) + min(len(suite.normal["id_test"]) - DAY - 20, 0)
        (trusted, rest), random = redrawn(suite, count, seed), np.random.default_rng(seed)
        detector = suite.fit(trusted)
        for name, strays in suite.strays.items():
            for _ in range(20):
                clean = random.permutation(rest.features)[:DAY]
                dirty = np.vstack([random.permutation(strays.features)[: DAY // 10], clean[DAY // 10 :]])
                (_, quiet), (table, verdict) = (detector.judge(day, false_discovery_rate=0.2) for day in (clean, dirty))
                flags = np.array(table["is_ood"])
                found[name].append(
                    [
                        quiet.abnormal,
                        verdict.abnormal,
                        verdict.kind == "shift",
                        verdict.strays_estimate / DAY,
                        verdict.strays_at_least > DAY // 10,
                        flags[DAY // 10 :].sum() / max(flags.sum(), 1),
                    ]
                )
    columns = (
        "clean, abnormal",
        "strays, abnormal",
        "called a shift",
        "estimate",
        "bound too high",
        "false discoveries",
    )
    for name, rows in found.items():
        yield {"pair": name} | dict(zip(columns, 100 * np.mean(rows, axis=0), strict=True))


def main():
    checks = {check.__name__: check for check in (rate, copies, classes, teach, days)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checks", nargs="+", choices=checks, default=list(checks))
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--suites", nargs="+")
    parser.add_argument(
        "--resaved", type=Path, help="`gric-ray embed` of re-saved trusted images, a set for each suite"
    )
    arguments = parser.parse_args()
    every = [suite for suite in suites(arguments.folder) if suite.name in (arguments.suites or [suite.name])]
    for name in arguments.checks:
        rows = [row for suite in every for row in checks[name](suite, arguments)]
        first, *columns = dict.fromkeys(column for row in rows for column in row)
        rows.append({first: "mean"} | {c: np.mean([row[c] for row in rows if c in row]) for c in columns})
        print(tabulate(rows, "keys", "github", floatfmt=".1f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
