"""Loads the accuracy benchmarks, which are stored embeddings from the default model.

Each benchmark is a subfolder with fit.parquet, id_test.parquet, classes.csv, and a Parquet file for each OOD set. Other
files whose names start with id_ are in-distribution too.
"""

import os
from dataclasses import dataclass
from functools import partial

from gric_ray import Settings
from gric_ray.data.rows import Batch
from gric_ray.data.sources.discovery import SourceSpec, discover
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.detection.fitting.priors import Priors
from gric_ray.detection.training import fit_detector
from gric_ray.models.fit_setup import build_fit_setup
from gric_ray.models.model import describe
from gric_ray.models.text import encode_texts
from gric_ray.settings import DEFAULT_MODEL

INPUTS = ("names", "labels only", "neither")


@dataclass
class Suite:
    name: str
    priors: Priors
    trusted: Batch
    normal: dict[str, Batch]
    strays: dict[str, Batch]

    def fit(self, rows=None, inputs="names", feedback=None, **settings):
        rows = self.trusted if rows is None else rows
        priors = self.priors if inputs == "names" else Priors(lexicon=self.priors.lexicon)
        rows = Batch.of(rows.features, ids=rows.ids) if inputs == "neither" else rows
        return fit_detector(rows, priors, Settings(**{"detectors": "fused"} | settings), feedback=feedback).detector


def read(path):
    files = discover(SourceSpec.of(str(path.resolve()))).embeddings.files
    return Batch.concatenate([batch for batch, _ in files.read()])


def suites(root):
    model = describe(DEFAULT_MODEL)
    encode = partial(encode_texts, model.spec, threads=os.cpu_count())
    for folder in sorted(root.glob("*/")):
        sets = {path.stem: read(path) for path in sorted(folder.glob("*.parquet"))}
        trusted, settings = sets.pop("fit"), Settings(classes=folder / "classes.csv")
        vocabulary, labels = Vocabulary(settings), set(trusted.labels)
        priors = build_fit_setup(
            model, vocabulary.prompts(labels, {}), vocabulary.lexicon, labels, settings, encode
        ).priors
        normal = {name: sets.pop(name) for name in list(sets) if name.startswith("id_")}
        yield Suite(folder.name, priors, trusted, normal, sets)
