"""Every detector on stored embeddings, averaged over calibration splits.

FOLDER has a subfolder for each benchmark, with fit.parquet, id_test.parquet, classes.csv, and a Parquet file
for each OOD set. The embeddings are the default model's.
"""

import argparse
import os
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tabulate import tabulate

from gric_ray import Settings
from gric_ray.encoders.briefing import brief
from gric_ray.encoders.model import describe
from gric_ray.encoders.text import encode_texts
from gric_ray.evaluation.metrics import separation
from gric_ray.fitting.knowledge import Knowledge
from gric_ray.fitting.rows import Batch
from gric_ray.settings import DEFAULT_MODEL
from gric_ray.sources import discover
from gric_ray.training import fit_detector
from gric_ray.vocabulary.classes import Vocabulary


def read(path):
    return Batch.concatenate([batch for batch, _ in discover(str(path.resolve())).embeddings.files.read()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=5)
    arguments = parser.parse_args()
    model, figures = describe(DEFAULT_MODEL), defaultdict(lambda: defaultdict(list))
    encode = partial(encode_texts, model.spec, threads=os.cpu_count())
    for folder in sorted(arguments.folder.glob("*/")):
        sets = {path.stem: read(path) for path in sorted(folder.glob("*.parquet"))}
        rows, settings = sets.pop("fit"), Settings(classes=folder / "classes.csv", detectors="all")
        vocabulary, labels = Vocabulary(settings), set(rows.labels)
        knowledge = brief(model, vocabulary.prompts(labels, {}), vocabulary.lexicon, labels, settings, encode).knowledge
        variants = {
            "": (rows, knowledge, "all"),
            ", no class names": (rows, Knowledge(), "fused"),
            ", no labels either": (Batch.of(rows.features, ids=rows.ids), Knowledge(), "fused"),
        }
        for suffix, (trusted, known, detectors) in variants.items():
            for seed in range(arguments.splits):
                detector = fit_detector(trusted, known, replace(settings, detectors=detectors, seed=seed)).detector
                scores = {name: detector.method_scores(batch.features) for name, batch in sets.items()}
                inliers = scores.pop("id_test")
                for name, by_method in scores.items():
                    for method, outliers in by_method.items():
                        found = separation(inliers[method], outliers)
                        figures[f"`{method}`{suffix}"][name].append((100 * found["auroc"], 100 * found["fpr95"]))

    table = []
    for method, pairs in figures.items():
        means = {name: np.mean(runs, axis=0) for name, runs in pairs.items()}
        means = {"mean": np.mean(list(means.values()), axis=0)} | means
        table.append({"detector": method} | {name: f"{auroc:.1f} / {fpr:.1f}" for name, (auroc, fpr) in means.items()})
    print(tabulate(table, "keys", "github"))


if __name__ == "__main__":
    main()
