"""Measures how much lower precision and fast decoding change embeddings and scores.

`runs A B` compares two finished jobs on the same images, such as fp32 and int8.
`decoding RUN PHOTOS` compares exact and fast decoding under RUN's detector, on large JPEGs tiled from PHOTOS.
"""

import argparse
import io
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image
from tabulate import tabulate

from gric_ray import Result
from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.rows import l2_normalise
from gric_ray.models.encoder import Encoder


def embeddings(result):
    table = pq.read_table(f"{result.folder}/embeddings").to_pandas().sort_values(["set", "id"])
    return l2_normalise(np.stack(table["embedding"]))


def runs(first, second):
    a, b = Result(first), Result(second)
    cosines = (embeddings(a) * embeddings(b)).sum(axis=1)
    print(f"cosine: mean {cosines.mean():.5f}, least {cosines.min():.5f}")
    pairs = zip(a.run["metrics"], b.run["metrics"], strict=True)
    rows = [
        [x["detector"], x["set"], 100 * x["auroc"], 100 * y["auroc"], 100 * (y["auroc"] - x["auroc"])] for x, y in pairs
    ]
    print(tabulate(rows, ["detector", "set", "AUROC", "AUROC", "change"], floatfmt=".2f"))


def mosaics(photos, count=16, tiles=8, side=348):
    """Tile photos into JPEGs of 2,784 px a side, with real fine detail. Fast decoding reads them at quarter size."""
    paths = sorted(Path(photos).rglob("*.jpg"))
    for first in np.linspace(0, len(paths) - 1, count).astype(int):
        mosaic, data = Image.new("RGB", (tiles * side,) * 2), io.BytesIO()
        for tile in range(tiles**2):
            photo = Image.open(paths[(first + tile % 16) % len(paths)]).resize((side, side))
            mosaic.paste(photo, (tile % tiles * side, tile // tiles * side))
        mosaic.save(data, "JPEG", quality=92)
        yield data.getvalue()


def decoding(run, photos):
    detector, files = Result(run).detector, list(mosaics(photos))
    runtime, recipe = Encoder(spec=detector.encoder, threads=os.cpu_count()).start(), detector.encoder.preprocessing
    exact, fast = (runtime(list(map(Decoder(recipe, 10**9, 10**9, fast=f), files))) for f in (False, True))
    cosines = (l2_normalise(exact) * l2_normalise(fast)).sum(axis=1)
    print(f"cosine: mean {cosines.mean():.5f}, least {cosines.min():.5f}")
    for (name, before), after in zip(
        detector.method_scores(exact).items(), detector.method_scores(fast).values(), strict=True
    ):
        moves = np.abs(after - before) / detector.calibration[name].std()
        print(f"{name}: moves {moves.mean():.3f}, at most {moves.max():.3f}, calibration standard deviations")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["runs", "decoding"])
    parser.add_argument("paths", nargs=2)
    arguments = parser.parse_args()
    {"runs": runs, "decoding": decoding}[arguments.what](*arguments.paths)
