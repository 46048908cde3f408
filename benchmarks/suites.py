"""The benchmarks of stored embeddings.

Their folder has a subfolder for each, with fit.parquet, id_test.parquet, classes.csv, and a Parquet file for each OOD
set. Other files that start with id_ are in-distribution too. The embeddings are the default model's.
"""

import os
from dataclasses import dataclass
from functools import partial

from gric_ray import Settings
from gric_ray.encoders.briefing import brief
from gric_ray.encoders.model import describe
from gric_ray.encoders.text import encode_texts
from gric_ray.fitting.knowledge import Knowledge
from gric_ray.fitting.rows import Batch
from gric_ray.settings import DEFAULT_MODEL
from gric_ray.sources.discovery import Origin, discover
from gric_ray.training import fit_detector
from gric_ray.vocabulary.classes import Vocabulary

INPUTS = ("names", "labels only", "neither")


@dataclass
class Suite:
    name: str
    knowledge: Knowledge
    trusted: Batch
    normal: dict[str, Batch]
    strays: dict[str, Batch]

    def fit(self, rows=None, inputs="names", lessons=None, **settings):
        rows = self.trusted if rows is None else rows
        knowledge = self.knowledge if inputs == "names" else Knowledge(lexicon=self.knowledge.lexicon)
        rows = Batch.of(rows.features, ids=rows.ids) if inputs == "neither" else rows
        return fit_detector(rows, knowledge, Settings(**{"detectors": "fused"} | settings), lessons=lessons).detector


def read(path):
    files = discover(Origin.of(str(path.resolve()))).embeddings.files
    return Batch.concatenate([batch for batch, _ in files.read()])


def suites(root):
    model = describe(DEFAULT_MODEL)
    encode = partial(encode_texts, model.spec, threads=os.cpu_count())
    for folder in sorted(root.glob("*/")):
        sets = {path.stem: read(path) for path in sorted(folder.glob("*.parquet"))}
        trusted, settings = sets.pop("fit"), Settings(classes=folder / "classes.csv")
        vocabulary, labels = Vocabulary(settings), set(trusted.labels)
        knowledge = brief(model, vocabulary.prompts(labels, {}), vocabulary.lexicon, labels, settings, encode).knowledge
        normal = {name: sets.pop(name) for name in list(sets) if name.startswith("id_")}
        yield Suite(folder.name, knowledge, trusted, normal, sets)
