"""Measures what `audit --boxes` costs: its time beside `--crop-boxes`, and each process's memory as the data set grows.

python -m benchmarks.box_cost --source ../shared/data/cells --rounds 2
python -m benchmarks.box_cost --images 1000 10000 --data DIR
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from tabulate import tabulate

from benchmarks import inputs
from benchmarks.scale import made, watch
from tests.support import models

CHECKOUT = Path(__file__).parents[1]
COLOURS, BOXES, SIDE = ("red", "green", "blue"), 6, 160


def write_data_set(folder, count):
    """Write a YOLO data set of coloured squares on random grounds."""
    random = np.random.default_rng(0)
    for part in ("images", "labels"):
        (folder / part).mkdir()
    (folder / "data.yaml").write_text(f"names: {list(COLOURS)}\n")
    for number in range(count):
        image = Image.fromarray(random.integers(60, 200, (10, 10, 3), np.uint8)).resize((SIDE, SIDE))
        kinds, centres, sides = (
            random.integers(3, size=BOXES),
            random.uniform(0.1, 0.9, (BOXES, 2)),
            random.uniform(0.1, 0.2, BOXES),
        )
        for kind, centre, side in zip(kinds, centres, sides, strict=True):
            ImageDraw.Draw(image).rectangle(
                (SIDE * np.r_[centre - side / 2, centre + side / 2]).tolist(), COLOURS[kind]
            )
        image.save(folder / f"images/{number:07}.jpg")
        np.savetxt(folder / f"labels/{number:07}.txt", np.c_[kinds, centres, sides, sides], "%.4g")


def measure(source, flags):
    with tempfile.TemporaryDirectory() as out:
        _, seconds, peaks = watch(["audit", source, "--out", out, *flags], CHECKOUT)
        timings = json.loads(Path(out, "run.json").read_text())["timings"]
    row = {"input": source.name, "flags": " ".join(getattr(flag, "name", flag) for flag in flags), "s": seconds}
    row |= {f"{stage} s": timings.get(stage) for stage in ("encoding", "boxes", "crops")}
    row |= {f"{role} MB": peaks.get(role) for role in ("driver", "encoder", "worker", "Ray")}
    print(row, flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path, help="a data set to time with the default models")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--images", type=int, nargs="*", default=[], help="sizes to run with tiny random models")
    parser.add_argument("--data", type=Path, help="a folder for the generated inputs")
    arguments, jobs = parser.parse_args(), []
    if arguments.source:
        jobs += [(arguments.source.resolve(), [flag]) for flag in ("--boxes", "--crop-boxes")] * arguments.rounds
    for family in ("dinov2", "clip") if arguments.images else ():
        flags = ["--boxes", "--model", made(arguments.data.resolve() / family, getattr(models, family))]
        sizes = [100, *arguments.images]  # the first fills the model cache
        jobs += [
            (made(arguments.data.resolve() / f"boxes-{n}", partial(write_data_set, count=n)), flags) for n in sizes
        ]
    print(inputs.hardware(), flush=True)
    print(tabulate([measure(*job) for job in jobs], "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
