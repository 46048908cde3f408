"""gric-ray against a plain loop, Ray's recipe and Daft, interleaved, on the same JPEGs and model."""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks import inputs, measure
from benchmarks.peers import PEERS
from gric_ray.settings import DEFAULT_MODEL

# Two operations a multiply-add: 12 blocks over 196 tokens of width 768, the patch embedding and the pooling head.
B16_OPERATIONS = 2 * 196 * 768 * (12 * (12 * 768 + 2 * 196) + 3 * 768)


def ceiling():
    """fp32 operations a second of a large matrix product on all cores, at its best."""
    matrix, best = np.ones((2048, 2048), np.float32), np.inf
    for _ in range(12):
        start = time.perf_counter()
        matrix @ matrix
        best = min(best, time.perf_counter() - start)
    return 2 * 2048**3 / best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--near-free", action="store_true", help="measure reading and decoding, with a tiny model")
    parser.add_argument("--images", type=int, help="default: 128, or 4,000 with --near-free")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without", action="append", default=[], choices=list(PEERS)[1:], help="leave a peer out")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        count = arguments.images or (4000 if arguments.near_free else 128)
        images = inputs.write_jpegs(Path(scratch, "images"), count)
        model = inputs.random_siglip(Path(scratch, "model"), near_free=True) if arguments.near_free else DEFAULT_MODEL
        variant = ("--decoding", "exact") if arguments.near_free else ("--precision", "int8")
        flags = {"gric-ray": ("--precision", "fp32"), f"gric-ray {' '.join(variant)}": variant}
        # Ours run on either side of the plain loop, because a shared machine's speed drifts.
        first, second = ((name, partial(measure.ours, model, images, *given)) for name, given in flags.items())
        plain, *others = ((n, partial(measure.peer, n, model, images)) for n in PEERS if n not in arguments.without)
        contenders = dict([first, plain, second, *others])
        measure.ours(model, images / "0000000.jpg", *variant)  # converts the model, which happens once a machine

        results, ceilings = {name: [] for name in contenders}, []
        for _ in range(arguments.rounds):
            ceilings.append(ceiling())
            for name, run in contenders.items():
                results[name].append(run())
                print(f"{name}: {results[name][-1].rate:.2f} images/s", flush=True)

    rows = []
    for name, runs in results.items():
        ratios = [run.rate / base.rate for run, base in zip(runs, results["plain loop"], strict=True)]
        cosines = (runs[0].embeddings * results["plain loop"][0].embeddings).sum(axis=1)
        rate = np.median([run.rate for run in runs])
        rows.append(
            {
                "": name,
                "images/s": f"{rate:.4g}",
                "× plain (range)": f"{np.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})",
                "start-up s": f"{np.median([run.start_up for run in runs]):.0f}",
                "whole job s": f"{np.median([run.wall for run in runs]):.0f}",
                "peak GB": f"{max(run.memory for run in runs) / 1e9:.1f}",
                "cosine mean / least": f"{cosines.mean():.5f} / {cosines.min():.5f}",
            }
            | ({} if arguments.near_free else {"of ceiling": f"{rate * B16_OPERATIONS / np.median(ceilings):.0%}"})
        )
    print(f"\n{inputs.hardware()}; fp32 ceiling {np.median(ceilings) / 1e9:.0f} GFLOP/s; {count} images")
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
