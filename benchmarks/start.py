"""Measures the time until the first image is encoded, just after the model's download and on later runs."""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks import inputs, measure
from gric_ray import Settings
from gric_ray.data.rows import l2_normalise
from gric_ray.data.vocabulary import wordnet
from gric_ray.models.model import describe
from gric_ray.models.text import encode_texts, text_embeddings
from gric_ray.settings import DEFAULT_MODEL


def lexicon():
    """Time embedding the lexicon in int8, and compare the result with the fp32 embeddings in the package."""
    spec, texts = describe(DEFAULT_MODEL).spec, [Settings().template.format(name=word) for word in wordnet.lexicon()]
    encode, start = partial(encode_texts, spec, threads=os.cpu_count()), time.perf_counter()
    found, seconds = l2_normalise(encode(texts, rough=True)), time.perf_counter() - start
    cosines = (found * text_embeddings(spec, texts, encode)).sum(axis=1)
    print(f"{len(texts):,} words in {seconds:.0f} s; cosine: mean {cosines.mean():.4f}, least {cosines.min():.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, rows = parser.parse_args().rounds, []
    lexicon()
    with tempfile.TemporaryDirectory() as scratch:
        images = inputs.write_jpegs(Path(scratch, "images"), 16)
        for precision in ("auto", "int8"):
            os.environ["GRIC_RAY_CACHE"] = f"{scratch}/{precision}"
            runs = (measure.ours(DEFAULT_MODEL, images, ["--precision", precision]) for _ in range(1 + rounds))
            first, *later = (run.start_up for run in runs)
            rows.append([precision, first, np.median(later)])
    print(inputs.hardware(), tabulate(rows, ["precision", "first run, s", "later, s"], floatfmt=".1f"), sep="\n")


if __name__ == "__main__":
    main()
