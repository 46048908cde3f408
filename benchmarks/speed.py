"""Compares gric-ray's speed with DataLoader loops, Ray Data and Daft, interleaved, on the same JPEGs and model."""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from benchmarks import inputs, measure
from benchmarks.peers import PEERS
from gric_ray.models.cpu import has_bf16
from gric_ray.settings import DEFAULT_MODEL

# Operations per image, at two per multiply-add: 12 blocks over 196 tokens of width 768, and the patch embedding.
B16_OPERATIONS = 2 * 196 * 768 * (12 * (12 * 768 + 2 * 196) + 768)
SIDE = 2048


def ceilings():
    """Return each precision's upper bound in images a second, from the best time of a large matrix product."""
    x = torch.ones(SIDE, SIDE)
    packed, scale = torch.ops.onednn.qlinear_prepack(x.char(), x.shape), x[0]
    rest = (1.0, 0, packed, scale, 0 * scale.int(), None, 1.0, 0, torch.float32, "none", [], "")
    products = {"fp32": partial(np.matmul, x.numpy(), x.numpy())}
    products |= {"bf16": partial(torch.matmul, x.bfloat16(), x.bfloat16())} if has_bf16() else {}
    products["int8"] = partial(torch.ops.onednn.qlinear_pointwise, x.byte(), *rest)
    best = dict.fromkeys(products, np.inf)
    for name in sorted(list(products) * 12):
        start = time.perf_counter()
        products[name]()
        best[name] = min(best[name], time.perf_counter() - start)
    return {name: 2 * SIDE**3 / seconds / B16_OPERATIONS for name, seconds in best.items()}


def ratios(runs, others):
    found = [run.rate / other.rate for run, other in zip(runs, others, strict=True)]
    return f"{np.median(found):.2f} ({min(found):.2f}–{max(found):.2f})"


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
        with_bf16 = has_bf16() and not arguments.near_free
        variants = ["", "--decoding exact" if arguments.near_free else "--precision int8"]
        variants += ["--precision bf16"] * with_bf16
        ours = [
            (f"gric-ray {flags}".strip(), partial(measure.ours, model, images, *flags.split())) for flags in variants
        ]
        left_out = [*arguments.without, *["plain bf16 loop"] * (not with_bf16)]
        plain, *others = ((name, partial(measure.peer, name, model, images)) for name in PEERS if name not in left_out)
        # gric-ray runs just before and after the baseline loop, because a shared machine's speed drifts.
        contenders = dict([ours[0], plain, *ours[1:], *others])
        for flags in variants:  # an untimed run, to fill the model cache
            measure.ours(model, images / "0000000.jpg", *flags.split())

        results, limits = {name: [] for name in contenders}, []
        for _ in range(arguments.rounds):
            limits.append(ceilings())
            for name, run in contenders.items():
                results[name].append(run())
                print(f"{name}: {results[name][-1].rate:.2f} images/s", flush=True)

    rows = []
    for name, runs in results.items():
        cosines = (runs[0].embeddings * results["plain loop"][0].embeddings).sum(axis=1)
        rows.append(
            {"": name, "images/s": f"{np.median([run.rate for run in runs]):.4g}"}
            | {f"× {loop}": ratios(runs, results[loop]) for loop in results if loop.startswith("plain")}
            | {
                "start-up s": f"{np.median([run.start_up for run in runs]):.0f}",
                "whole job s": f"{np.median([run.wall for run in runs]):.0f}",
                "peak GB": f"{max(run.memory for run in runs) / 1e9:.1f}",
                "cosine mean / least": f"{cosines.mean():.5f} / {cosines.min():.5f}",
            }
        )
    limit = ", ".join(f"{name} {np.median([some[name] for some in limits]):.1f}" for name in limits[0])
    print(f"\n{inputs.hardware()}; {count} images; ceilings for B/16 in images/s: {limit}")
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
