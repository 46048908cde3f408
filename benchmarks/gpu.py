"""Checks and times the GPU path, with a random-weight B/16 and generated JPEGs. The encoder alone needs no Ray."""

import argparse
import contextlib
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from tabulate import tabulate

from benchmarks import inputs
from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.rows import l2_normalise
from gric_ray.models.devices import CUDA, usable_gpu
from gric_ray.models.encoder import Encoder
from gric_ray.models.model import describe

SHARD, CHECKED = 2000, 32
LEAST_COSINE = {"fp32": 0.9999, "fp16": 0.999, "bf16": 0.99}


def agreement(vectors, numbers, reference, precision):
    """Compare embeddings with the CPU's of the images with these numbers.

    A random model gives similar embeddings to all images, so each must also be nearest to its own reference.
    """
    cosines = l2_normalise(vectors).astype(np.float64) @ reference.T
    own = cosines[np.arange(len(numbers)), numbers]
    is_ok = own.min() >= LEAST_COSINE[precision] and (cosines.argmax(axis=1) == numbers).all()
    return {"least cosine to CPU fp32": f"{own.min():.6f}", "check": "ok" if is_ok else "FAILED"}


def encoder_rows(spec, jpegs, reference, arguments):
    """Time the encoder from arrays in host memory to embeddings in host memory, in each of its variants."""
    variants = [("fp32", False, False), ("fp16", False, False), ("bf16", False, False)]
    variants += [("fp16", True, False)] * (not arguments.no_compile)
    variants += [("fp16", False, True)] * bool(importlib.util.find_spec("torchvision"))
    for precision, compiled, on_device in variants:
        plan = Encoder(
            spec=replace(spec, precision=precision), on_gpu=True, batch_size=arguments.batch_size, compile=compiled
        )
        runtime = replace(plan, threads=torch.get_num_threads()).start()
        images = list(map(Decoder(spec.preprocessing, 10**8, 10**8, leave_jpegs=on_device), jpegs))
        # Every batch differs and is checked, because a race between CUDA streams would swap one batch for another.
        numbers = np.random.default_rng(0).integers(len(images), size=runtime.batch_size)
        work, start = [images[number] for number in numbers], time.perf_counter()
        results = [runtime(work)]
        first_call, start = time.perf_counter() - start, time.perf_counter()
        while time.perf_counter() - start < arguments.seconds:
            results.append(runtime(work))
        yield {
            "encoder alone": precision + ", compiled" * compiled + ", from JPEG bytes" * on_device,
            "images/s": f"{(len(results) - 1) * len(work) / (time.perf_counter() - start):,.0f}",
            "first call s": f"{first_call:.1f}",
        } | agreement(np.concatenate(results), np.tile(numbers, len(results)), reference, precision)


def job_row(model, shards, images, flags, reference):
    """Time `gric-ray embed` from tar shards to Parquet, and check the stored embeddings of the first images of each.

    Images are decoded ahead while the model loads, which flatters the job's own rate. The sustained rate therefore
    covers only the time from half of the images being stored to nine tenths.
    """
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "gric_ray", "embed", f"x={shards}", "--model", model, "--out", out, *flags]
        folder, written, start = Path(out, "embeddings/set=x"), {}, time.time()
        with subprocess.Popen(command, stdout=sys.stderr) as job:
            while job.poll() is None:
                time.sleep(0.5)
                for path in set(folder.glob("*.parquet")) - written.keys():
                    with contextlib.suppress(FileNotFoundError):  # the job compacts its files at the end
                        written[path] = path.stat().st_mtime, pq.read_metadata(path).num_rows
        if job.returncode:
            sys.exit(f"{command} failed")
        wall, encoding = time.time() - start, json.loads(Path(out, "run.json").read_text())["encoding"]
        stored = pq.read_table(folder, columns=["id", "embedding"])
    times, rows = np.array(sorted(written.values())).T
    half, most = np.interp([0.5 * images, 0.9 * images], rows.cumsum(), times)
    numbers = pc.utf8_slice_codeunits(stored["id"], -9, -4).cast("int64").to_numpy()
    checked = numbers < len(reference)
    vectors = np.stack(stored["embedding"].filter(checked).to_numpy())
    row = {
        "whole job": " ".join(flags),
        "sustained images/s": f"{0.4 * images / (most - half):,.0f}" if most > half else "",
        "its own figure": f"{encoding['images_per_second']:,.0f}",
        "bottleneck": encoding["limit"],
        "start-up s": f"{encoding['started_at'] - start:.0f}",
        "total s": f"{wall:.0f}",
    } | agreement(vectors, numbers[checked], reference, "fp16")
    return row if len(stored) == len(stored["id"].unique()) == images else row | {"check": "FAILED"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=5, help="for each variant of the encoder; 0 leaves them out")
    parser.add_argument("--images", type=int, default=200_000, help="for each whole job; 0 leaves them out")
    parser.add_argument("--job", action="append", metavar="FLAGS", help="as in --job=--gpu-decode; repeats")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="run the same code on a CPU, with a tiny model")
    arguments = parser.parse_args()
    kind, why_not = usable_gpu()
    if why_not and not arguments.rehearse:
        sys.exit(f"no usable GPU ({why_not}); --rehearse runs the same code on the CPU")
    name = torch.cuda.get_device_name() if kind == CUDA else kind
    print(name, f"torch {torch.__version__}", inputs.hardware(), sep="; ")
    with tempfile.TemporaryDirectory() as scratch:
        torch.manual_seed(0)
        model = inputs.random_siglip(Path(scratch, "model"), near_free=arguments.rehearse)
        spec, jpegs = describe(model).spec, list(inputs.jpegs(min(CHECKED, arguments.batch_size)))
        on_cpu = Encoder(spec=spec, threads=torch.get_num_threads()).start_torch()
        reference = l2_normalise(on_cpu(list(map(Decoder(spec.preprocessing, 10**8, 10**8), jpegs))))
        rows, jobs = list(encoder_rows(spec, jpegs, reference, arguments)) if arguments.seconds else [], []
        print(tabulate(rows, "keys", "github", disable_numparse=True), flush=True)
        if arguments.images and importlib.util.find_spec("ray"):
            torch.cuda.empty_cache()
            each = min(arguments.images, SHARD)
            count = arguments.images // each
            shards = inputs.write_shards(Path(scratch, "shards"), inputs.jpegs(each), count)
            for flags in arguments.job or [""]:
                words = [f"--batch-size={arguments.batch_size}", *flags.split()]
                jobs.append(job_row(model, shards, count * each, words, reference))
                print(jobs[-1], file=sys.stderr, flush=True)
            print(tabulate(jobs, "keys", "github", disable_numparse=True))
    sys.exit(any(row["check"] != "ok" for row in rows + jobs))


if __name__ == "__main__":
    main()
