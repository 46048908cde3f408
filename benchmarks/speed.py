"""Compares gric-ray's speed with other engines and pipelines, interleaved, on the same JPEGs and model."""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from benchmarks import inputs, measure
from benchmarks.peers import PEERS, missing_package
from gric_ray.models.checkpoints import fetch
from gric_ray.models.cpu import has_bf16
from gric_ray.settings import DEFAULT_MODEL

# Operations per image, at two per multiply-add: 12 blocks over 196 tokens of width 768, and the patch embedding.
B16_OPERATIONS = 2 * 196 * 768 * (12 * (12 * 768 + 2 * 196) + 768)
SIDE, WARM_UP_IMAGES = 2048, 32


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


def peers_to_run(arguments):
    """Choose the baselines: pipelines for a tiny model, and otherwise engines too. Say which cannot run here."""
    for name in arguments.only or PEERS:
        is_engine = name.startswith(("torch", "ONNX", "OpenVINO")) or "bf16" in name
        if name in arguments.without or (is_engine and arguments.near_free) or ("bf16" in name and not has_bf16()):
            continue
        if package := missing_package(name):
            print(f"{name} is left out, because {package} is not installed.", file=sys.stderr)
        else:
            yield name


def model_and_flags(arguments, scratch):
    """Return the model's folder, and the flags of each gric-ray job. The first two jobs are compared with all."""
    if arguments.near_free:
        return inputs.random_siglip(scratch / "model", near_free=True), ["", "--decoding exact"]
    model = inputs.random_clip(scratch / "model") if arguments.clip else fetch(DEFAULT_MODEL).folder
    return model, arguments.job or ["", "--precision int8"]


def run_each(contenders, images):
    """Measure each contender once. A baseline that fails is dropped from `contenders`."""
    found = {}
    for name, run in list(contenders.items()):
        try:
            found[name] = run(images)
            print(f"{name}: {found[name].rate:.2f} images/s", flush=True)
        except SystemExit as failure:
            if name not in PEERS:
                raise
            print(f"{name} is left out, because {failure}", file=sys.stderr)
            del contenders[name]
    return found


def table_of(results, compared, exact):
    """Tabulate the runs of each contender. `exact` are the fp32 embeddings of the first images."""
    rows = []
    for name, runs in results.items():
        cosines = (runs[0].embeddings[: len(exact)] * exact).sum(axis=1)
        rows.append(
            {
                "": name,
                "images/s": f"{np.median([run.rate for run in runs]):.4g}",
                **{f"{ours} ÷ this": ratios(results[ours], runs) for ours in compared},
                "start-up s": f"{np.median([run.start_up for run in runs]):.1f}",
                "whole job s": f"{np.median([run.wall for run in runs]):.1f}",
                "peak GB": f"{runs[-1].memory / 1e9:.1f}",
                "cosine mean / least": f"{cosines.mean():.5f} / {cosines.min():.5f}",
            }
        )
    return tabulate(rows, "keys", "github", disable_numparse=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--near-free", action="store_true", help="measure reading and decoding, with a tiny model")
    model.add_argument("--clip", action="store_true", help="a CLIP-B/16 with random weights, instead of SigLIP")
    parser.add_argument("--images", type=int, help="default: 128, or 4,000 with --near-free")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", action="append", help="a job's flags, as in --job='--precision fp32'; may be repeated")
    parser.add_argument("--only", nargs="+", choices=list(PEERS), help="run just these peers")
    parser.add_argument("--without", action="append", default=[], choices=list(PEERS), help="leave a peer out")
    parser.add_argument("--prepared", type=Path, help="a folder that keeps the peers' conversions of this one model")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    count = arguments.images or (4000 if arguments.near_free else 128)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (model, variants), prepared = model_and_flags(arguments, scratch), arguments.prepared or scratch
        images, few = (inputs.write_jpegs(scratch / str(n), n) for n in (count, min(count, WARM_UP_IMAGES)))
        ours = {f"gric-ray {flags}".strip(): partial(measure.ours, model, flags=flags.split()) for flags in variants}
        peers = [(name, partial(measure.peer, name, model, prepared=prepared)) for name in peers_to_run(arguments)]
        # gric-ray runs amid the others, because a shared machine's speed drifts.
        contenders = dict([*peers[: len(peers) // 2], *ours.items(), *peers[len(peers) // 2 :]])
        print("Warming up, so that every conversion and compilation is cached.")
        run_each(contenders, few)
        exact, rounds, limits = measure.peer("plain loop", model, few, prepared).embeddings, [], []
        for number in range(arguments.rounds):
            print(f"Round {number + 1}")
            limits.append(ceilings())
            rounds.append(run_each(contenders, images))
    limit = ", ".join(f"{name} {np.median([some[name] for some in limits]):.1f}" for name in limits[0])
    table = table_of({name: [one[name] for one in rounds] for name in contenders}, list(ours)[:2], exact)
    print(f"\n{inputs.hardware()}; {count} images; ceilings for B/16 in images/s: {limit}\n{table}")


if __name__ == "__main__":
    main()
