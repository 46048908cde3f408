"""Fits and scores 128,000 and 1,280,000 generated embeddings, and encodes a folder of 200,000 small files."""

import argparse
import json
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tabulate import tabulate

from benchmarks import inputs, measure
from gric_ray.fitting.rows import unit
from gric_ray.storage.embeddings import embedding_array

DIMENSIONS, CLASSES, ROWS_A_FILE = 768, 1000, 16_000


def write_embeddings(folder, rows):
    random = np.random.default_rng(0)
    centres = random.normal(size=(CLASSES, DIMENSIONS)).astype(np.float32)
    folder.mkdir()
    for first in range(0, rows, ROWS_A_FILE):
        labels = random.integers(CLASSES, size=min(ROWS_A_FILE, rows - first))
        vectors = centres[labels] + random.standard_normal((len(labels), DIMENSIONS), np.float32)
        ids = [f"{label}/{first + row}.jpg" for row, label in enumerate(labels)]
        table = pa.table({"id": ids, "label": labels, "embedding": embedding_array(vectors)})
        pq.write_table(table, folder / f"{first:09}.parquet", use_dictionary=False)
    return folder


def numpy_covariance(folder):
    """The yardstick: read each file, and add up float64 sums and products on all cores."""
    count, total, products = 0, np.zeros(DIMENSIONS), np.zeros((DIMENSIONS, DIMENSIONS))
    for path in sorted(folder.iterdir()):
        column = pq.read_table(path, columns=["embedding"])["embedding"].combine_chunks()
        x = column.flatten().to_numpy().reshape(-1, DIMENSIONS).astype(np.float64)
        count, total, products = count + len(x), total + x.sum(axis=0), products + x.T @ x
    return products / count - np.outer(total, total) / count**2


def statistics_seconds(folder):
    """NumPy's and the product's, in turns. The product also draws the calibration slice and the sample,
    scales to unit length and takes class means. Only the start of Ray and of its workers is left out."""
    import ray

    from gric_ray.fitting.split import Split, summarise
    from gric_ray.pipeline.reduce import Distributed
    from gric_ray.pipeline.session import start_local
    from gric_ray.sources import discover

    def ours():
        rows = Distributed(discover(str(folder)).embeddings.files)
        summarise(rows, Split.plan(rows, seed=0, hold_out=True), unit)

    start_local(logging_level="ERROR", log_to_driver=False)
    Distributed(discover(str(folder)).embeddings.files).reduce(len, max, features=False)
    contenders = (lambda: numpy_covariance(folder), ours)
    seconds = [[timeit.timeit(work, number=1) for work in contenders] for _ in range(2)]
    ray.shutdown()
    return np.min(seconds, axis=0)


def fit_and_score(rows, flags):
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_embeddings(Path(scratch, "id"), rows)
        command = [sys.executable, "-m", "gric_ray", "fit", "--id", folder, "--out", f"{scratch}/out", *flags]
        _, wall, memory = measure.watch(command, children=False)
        run = json.loads(Path(scratch, "out/run.json").read_text())
        assert run["sets"]["id"]["scored"] == rows
        print(f"{rows:,} rows: {wall:.0f} s, driver peak {memory / 1e6:.0f} MB", flush=True)
        yardstick, ours = statistics_seconds(folder)
    return {
        "rows": rows,
        "whole job s": wall,
        "fitting s": run["timings"]["fitting"],
        "scoring s": run["timings"]["scoring"],
        "driver peak MB": memory / 1e6,
        "statistics s": ours,
        "NumPy s": yardstick,
    }


def encode_files(count):
    """32 px PNGs in 1,000 folders, and a model of that size that costs next to nothing. Then the same job again."""
    with tempfile.TemporaryDirectory() as scratch:
        model, folder = inputs.random_siglip(Path(scratch, "model"), near_free=True, side=32), Path(scratch, "images")
        folder.mkdir()
        Image.new("RGB", (32, 32)).save(folder / "0.png")
        measure.ours(model, folder)  # converts the model, which a machine does once
        small = (folder / "0.png").read_bytes()
        for label in range(CLASSES):
            (folder / f"class-{label}").mkdir()
        for number in range(1, count):
            (folder / f"class-{number % CLASSES}/{number:07}.png").write_bytes(small)

        command = [
            sys.executable,
            "-m",
            "gric_ray",
            "embed",
            f"x={folder}",
            "--model",
            model,
            "--out",
            f"{scratch}/out",
        ]
        started, wall, memory = measure.watch(command, children=False)
        run = json.loads(Path(scratch, "out/run.json").read_text())
        assert (run["sets"]["x"]["encoded"], run["sets"]["x"]["failed"]) == (count, 0)
        _, again, _ = measure.watch(command, children=False)
    return {
        "files": count,
        "first image s": run["encoding"]["started_at"] - started,
        "whole job s": wall,
        "driver peak MB": memory / 1e6,
        "run again s": again,
    }


def main():
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags go to `gric-ray fit`.")
    parser.add_argument("--rows", type=int, nargs="*", default=[128_000, 1_280_000])
    parser.add_argument("--files", type=int, nargs="*", default=[200_000])
    arguments, flags = parser.parse_known_args()
    print(inputs.hardware())
    for table in (
        (fit_and_score(rows, flags) for rows in arguments.rows),
        map(encode_files, filter(None, arguments.files)),
    ):
        print(tabulate(list(table), "keys", "github", floatfmt=".1f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
