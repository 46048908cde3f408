"""Measures --adapt on the benchmarks of `suites.py`: FPR95 without it and with it, and false alarms, in percent.

A set is id_test with a share of one OOD set, drawn several times. The mean leaves out cifar10.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

from benchmarks.left_out import left_out, mean, show
from benchmarks.suites import INPUTS, suites
from gric_ray.data.rows import Batch
from gric_ray.detection.evaluation.metrics import separation
from gric_ray.detection.fitting.calibration import p_values
from gric_ray.detection.verdicts.adaptation import Adaptation

SHARES = (20, 5, 2)
GRID = {
    "verdicts.adaptation.STRENGTH": (15.0, 25.0, 40.0),
    "verdicts.adaptation.MAX_INCREASE": (4.0, 8.0),
    "verdicts.adaptation.PENALTY": (1.0, 3.0),
}
GATE_GRID = {
    "verdicts.suspicion.MIN_EVIDENCE": (2.0, 3.0),
    "verdicts.suspicion.MIN_SHARE_WITHOUT_NEIGHBOURS": (0.5, 0.7),
    "verdicts.suspicion.CONFIDENCE_RAMP": ((1.5, 3.5), (3.0, 5.0)),
    "verdicts.suspicion.MAX_EXTRA_SHARE": (0.15, 0.25),
}


class Pair:
    """A benchmark's detector and one of its OOD sets. Plain scores are computed once."""

    def __init__(self, suite, detector, name):
        self.suite, self.name, self.detector = suite.name, name, detector
        self.normal, self.strays = suite.normal["id_test"].features, suite.strays[name].features
        vectors = np.vstack([self.normal, self.strays])
        self._scores = dict(zip(map(bytes, vectors), detector.method_scores(vectors)["fused"], strict=True))

    def plain(self, vectors):
        return np.array([self._scores[bytes(vector)] for vector in vectors])

    def adapted(self, vectors):
        """Return a set's scores with --adapt, and which of its images are flagged."""
        scores, calibration = self.plain(vectors), self.detector.calibration["fused"]
        if adaptation := Adaptation.to(self.detector.reference, Batch.of(vectors), self.plain):
            scores, calibration = adaptation(vectors, scores), adaptation.calibration
        return scores, p_values(scores, calibration) <= self.detector.false_alarm_rate

    def measure(self, shares, draws):
        row, normal = {"suite": self.suite, "strays": self.name}, len(self.normal)
        for share in shares:
            found, count = [], round(normal * share / (100 - share))
            for seed in range(draws):
                mixed = np.vstack([self.normal, np.random.default_rng(seed).permutation(self.strays)[:count]])
                scores, is_flagged = self.adapted(mixed)
                fpr95 = [separation(*np.split(some, [normal]))["fpr95"] for some in (self.plain(mixed), scores)]
                found.append([*fpr95, is_flagged[:normal].mean()])
            row[f"{share}%"], row[f"{share}%, adapted"], false_alarms = 100 * np.mean(found, axis=0)
            row.setdefault("normal flagged", false_alarms)
        plain = 100 * np.mean(self.detector.score(self.normal)["is_ood"])
        return row | {"clean": plain, "clean, adapted": 100 * self.adapted(self.normal)[1].mean()}


def pairs_of(benchmarks, inputs):
    fitted = ((suite, suite.fit(inputs=inputs)) for suite in benchmarks)
    return [Pair(suite, detector, name) for suite, detector in fitted for name in suite.strays]


def drawn_like(rows, count, random):
    """Draw rows from a Gaussian for each label, with its mean and covariance."""
    labels, drawn = random.choice(rows.labels, count), np.zeros((count, rows.features.shape[1]), np.float32)
    for label in np.unique(labels):
        own = rows.features[rows.labels == label]
        mix = random.standard_normal((np.sum(labels == label), len(own)), np.float32) / len(own) ** 0.5
        drawn[labels == label] = own.mean(axis=0) + mix @ (own - own.mean(axis=0))
    return Batch.of(drawn, labels)


def large(suite, name, count):
    """Measure simulated sets that exceed the sample, against 1,000 trusted images."""
    random = np.random.default_rng(0)
    normal, strays = Batch.concatenate([suite.trusted, suite.normal["id_test"]]), suite.strays[name]
    detector, row = suite.fit(drawn_like(normal, 1000, random), "labels only"), {"suite": suite.name}
    for share in (20, 2):
        split = count * (100 - share) // 100
        mixed = np.vstack(
            [drawn_like(normal, split, random).features, drawn_like(strays, count - split, random).features]
        )
        table = detector.judge(mixed, adapt=True)[0]
        for heading, column in ((f"{share}%", "score_fused"), (f"{share}%, adapted", "ood_score")):
            row[heading] = 100 * separation(*np.split(table[column].to_numpy(), [split]))["fpr95"]
        row[f"{share}%, normal flagged"] = 100 * np.mean(table["is_ood"][:split])
    return row


def loss(rows):
    return sum(mean(rows, f"{share}%, adapted") for share in SHARES if f"{share}%" in rows[0]) + mean(
        rows, "clean, adapted"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--inputs", choices=INPUTS, default="labels only")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument(
        "--left-out", action="store_true", help="also choose the constants with each benchmark left out"
    )
    parser.add_argument("--large", type=int, metavar="N", help="also simulate sets of so many images")
    arguments = parser.parse_args()
    every, draws = list(suites(arguments.folder)), arguments.draws
    usual = pairs_of([suite for suite in every if suite.name != "cifar10"], arguments.inputs)
    show("The benchmarks' own pairs", [pair.measure(SHARES, draws) for pair in usual])
    held = itertools.chain.from_iterable(suite.with_held_out_classes() for suite in every)
    others = pairs_of([*(suite for suite in every if suite.name == "cifar10"), *held], arguments.inputs)
    show("cifar10, and a quarter of the classes as strays", [pair.measure(SHARES, 3) for pair in others])
    if arguments.large:
        simulated = [large(suite, name, arguments.large) for suite in every for name in list(suite.strays)[-1:]]
        show(f"Simulated sets of {arguments.large:,} images", simulated)
    for grid, shares in ((GRID, (20,)), (GATE_GRID, (20, 2))) if arguments.left_out else ():

        def measure(shares=shares):
            return [pair.measure(shares, draws if pair in usual else 2) for pair in usual + others]

        rows = [row for row in left_out(grid, measure, loss) if row["strays"] in {pair.name for pair in usual}]
        show("Constants chosen on all pairs of the other benchmarks", rows)


if __name__ == "__main__":
    main()
