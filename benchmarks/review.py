"""Measures the review's orders with a simulated reviewer, on the benchmarks of `suites.py`.

The reviewer always takes the first undecided image, decides rightly, and stops after 1.5 times as many images as there
are strays. The figures are the percentage of strays seen by then. A scored day is id_test with a fifth of strays.
The estimate of unseen strays is checked when it first shows, halfway and at the end. It is close if it is within a
factor of two, or two images.
"""

import argparse
import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import gric_ray
from benchmarks.left_out import left_out, mean, show
from benchmarks.suites import INPUTS, suites
from gric_ray.auditing.ensemble import FoldEnsemble
from gric_ray.data.rows import Batch
from gric_ray.detection.fitting.kernel_ridge import ScoreScale
from gric_ray.detection.fitting.priors import Priors
from gric_ray.detection.verdicts.review_order import MAX_TRUSTED, Examples, Projection, presumed_normal
from gric_ray.reviewing.learned_order import MIN_DECISIONS

LOOKS_PER_STRAY = 1.5
GRID = {
    "verdicts.review_order.WHITENING": (0.0, 0.5),
    "verdicts.review_order.PENALTY": (0.3, 1.0),
    "verdicts.review_order.STRENGTH": (8.0, 14.0, 24.0),
}


@dataclass
class Task:
    """One set to review. Scores are standardised."""

    vectors: np.ndarray
    scores: np.ndarray
    is_stray: np.ndarray
    trusted: np.ndarray
    trusted_scores: np.ndarray

    def review(self):
        """Return the share of strays seen in the fixed and the learned order, and of estimates that were close."""
        projection, looks = Projection.of(self.vectors, self.trusted), round(LOOKS_PER_STRAY * self.is_stray.sum())
        points, left, seen = projection(self.vectors), np.arange(len(self.scores)), []
        trusted, stand_ins = (
            Examples.of_trusted(projection(self.trusted), self.trusted_scores),
            presumed_normal(self.scores),
        )
        normal = trusted if len(self.trusted) else Examples.of_trusted(points[stand_ins], self.scores[stand_ins])

        def learn(examples):
            examples = examples.with_decisions(points[seen], self.scores[seen], self.is_stray[seen])
            return examples, examples.learned_scores(points[left], self.scores[left])

        are_close = []
        while len(seen) < looks:
            seen.append(left[learn(trusted)[1].argmax() if seen else self.scores.argmax()])
            left = left[left != seen[-1]]
            if len(seen) in (MIN_DECISIONS, looks // 2, looks):
                unseen, estimate = self.is_stray[left].sum(), Examples.stray_chances(*learn(normal)).sum()
                are_close.append(abs(estimate - unseen) <= 2 or unseen / 2 <= estimate <= 2 * unseen)
        fixed = np.argsort(-self.scores)[:looks]
        return *(self.is_stray[some].sum() / self.is_stray.sum() for some in (fixed, seen)), np.mean(are_close)


def mixed(normal, strays, percent, seed):
    """Return the normal rows with a share of strays, which take labels at random, and a mask of those."""
    random, count = np.random.default_rng(seed), round(len(normal) * percent / (100 - percent))
    added = random.permutation(strays.features)[:count]
    labels = np.concatenate([normal.labels, random.choice(normal.labels, len(added))])
    return Batch.of(np.vstack([normal.features, added]), labels), np.arange(len(labels)) >= len(normal)


def days(suite, inputs, draws):
    """Yield each OOD set's name, and scored days that hold its strays."""
    detector = suite.fit(inputs=inputs)
    reference, scale = detector.reference, ScoreScale.of(detector.reference.scores)
    trusted = reference.embeddings[:MAX_TRUSTED], scale.standardised(reference.scores[:MAX_TRUSTED])

    def task(rows, is_stray):
        scores = scale.standardised(detector.method_scores(rows.features)["fused"])
        return Task(rows.features, scores, is_stray, *trusted)

    for name, strays in suite.strays.items():
        yield name, [task(*mixed(suite.normal["id_test"], strays, 20, seed)) for seed in range(draws)]


def audits(suite, inputs, draws):
    """Do the same for audits of id_test and the trusted images, with a twentieth of strays."""
    normal = Batch.concatenate([suite.trusted, suite.normal["id_test"]])

    def task(rows, is_stray):
        labels = np.where(inputs == "neither", "", rows.labels)
        rows, priors = (
            Batch(np.arange(len(rows)), labels, rows.features),
            suite.priors if inputs == "names" else Priors(),
        )
        scores = FoldEnsemble.fit(rows, priors, gric_ray.Settings()).judge(rows).stray_scores
        return Task(rows.features, scores, is_stray, rows.features[:0], scores[:0])

    for name, strays in suite.strays.items():
        yield name, [task(*mixed(normal, strays, 5, seed)) for seed in range(draws)]


def tasks_of(benchmarks, kind, every_inputs, draws):
    """Return the tasks by benchmark and OOD set, and then by what the fit is given."""
    tasks = {}
    for suite, inputs in itertools.product(benchmarks, every_inputs):
        for name, some in kind(suite, inputs, draws):
            tasks.setdefault((suite.name, name), {})[inputs] = some
    return tasks


def measure(tasks):
    rows = []
    for (suite, name), by_inputs in tasks.items():
        row, close = {"suite": suite, "strays": name}, []
        for inputs, some in by_inputs.items():
            found = 100 * np.mean([task.review() for task in some], axis=0)
            row[f"{inputs}, fixed"], row[f"{inputs}, learned"], close = *found[:2], [*close, found[2]]
        rows.append(row | {"estimate close": np.mean(close)})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--inputs", choices=INPUTS, nargs="+", default=["names", "neither"])
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument(
        "--left-out", action="store_true", help="also choose the constants with each benchmark left out"
    )
    arguments = parser.parse_args()
    every, given = list(suites(arguments.folder)), arguments.inputs
    usual = [suite for suite in every if suite.name not in ("cifar10", "aerial")]
    held = list(itertools.chain.from_iterable(suite.with_held_out_classes() for suite in every))
    tasks = tasks_of(usual, days, given, arguments.draws)
    show("Scored days", measure(tasks))
    show("Aerial photos", measure(tasks_of([one for one in every if one.name == "aerial"], days, given, 5)))
    show("A quarter of the classes as strays", measure(tasks_of(held, days, given, 1)))
    show("Audits", measure(tasks_of([one for one in every if one.name != "cifar10"], audits, given, 2)))
    if arguments.left_out:
        rows = left_out(GRID, lambda: measure(tasks), lambda rows: -sum(mean(rows, f"{one}, learned") for one in given))
        show("Scored days, with constants chosen on the other benchmarks", rows)


if __name__ == "__main__":
    main()
