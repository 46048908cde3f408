"""Loads the accuracy benchmarks, which are stored embeddings from the default model.

Each benchmark is a subfolder with fit.parquet, id_test.parquet, classes.csv, and a Parquet file for each OOD set. Other
files whose names start with id_ are in-distribution too.
"""

import os
from dataclasses import dataclass
from functools import partial

import numpy as np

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

    def fit(self, rows=None, inputs="names", feedback=None, make_copies=None, **settings):
        rows = self.trusted if rows is None else rows
        priors = self.priors if inputs == "names" else Priors(lexicon=self.priors.lexicon)
        rows = Batch.of(rows.features, ids=rows.ids) if inputs == "neither" else rows
        settings = Settings(**{"detectors": "fused"} | settings)
        return fit_detector(rows, priors, settings, feedback=feedback, make_copies=make_copies).detector

    def with_held_out_classes(self):
        """Yield up to four more benchmarks, in each of which a quarter of the classes play the strays."""
        labels, normal = np.random.default_rng(1).permutation(np.unique(self.trusted.labels)), self.normal["id_test"]
        for first in range(min(len(labels), 4) if len(labels) > 2 else 0):
            held = labels[first::4]
            is_kept, is_stray = ~np.isin(self.priors.labels, held), np.isin(normal.labels, held)
            texts = {name: getattr(self.priors, name)[is_kept] for name in ("plain", "informative")}
            priors = Priors(lexicon=self.priors.lexicon, labels=tuple(np.array(self.priors.labels)[is_kept]), **texts)
            trusted, strays = (
                self.trusted[~np.isin(self.trusted.labels, held)],
                {f"{self.name} {first}": normal[is_stray]},
            )
            yield Suite(self.name, priors, trusted, {"id_test": normal[~is_stray]}, strays)


def read(path):
    files = discover(SourceSpec.of(str(path.resolve()))).embeddings.files
    return Batch.concatenate([batch for batch, _ in files.read()])


def priors_of(classes, labels):
    """Embed the lexicon, and the prompts of a class list."""
    model, settings = describe(DEFAULT_MODEL), Settings(classes=classes)
    vocabulary, encode = Vocabulary(settings), partial(encode_texts, model.spec, threads=os.cpu_count())
    return build_fit_setup(model, vocabulary.prompts(labels, {}), vocabulary.lexicon, labels, settings, encode).priors


def suite_of(folder, sets):
    """Make a benchmark from its sets' rows, and the folder that has its classes.csv."""
    trusted, normal = sets.pop("fit"), {name: sets.pop(name) for name in list(sets) if name.startswith("id_")}
    return Suite(folder.name, priors_of(folder / "classes.csv", set(trusted.labels)), trusted, normal, sets)


def suites(root):
    for folder in sorted(root.glob("*/")):
        yield suite_of(folder, {path.stem: read(path) for path in sorted(folder.glob("*.parquet"))})
