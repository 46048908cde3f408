"""Checks and times the GPU path, with a random-weight B/16 and generated JPEGs. The encoder alone needs no Ray."""

import argparse
import importlib.util
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks import inputs, measure
from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.rows import l2_normalise
from gric_ray.models.devices import CUDA, usable_gpu
from gric_ray.models.encoder import Encoder
from gric_ray.models.model import describe

SHARD = 2000
LEAST_COSINE = {"fp32": 0.9999, "fp16": 0.999, "bf16": 0.99}


def encoder_rows(model, arguments):
    spec, jpegs = describe(model).spec, list(inputs.jpegs(min(32, arguments.batch_size)))
    decoder = Decoder(spec.preprocessing, 10**8, 10**8)
    pixels = list(map(decoder, jpegs))
    reference = l2_normalise(Encoder(spec=spec, threads=torch.get_num_threads()).start_torch()(pixels))
    variants = [("fp32", False, False), ("fp16", False, False), ("bf16", False, False)]
    variants += [("fp16", True, False)] * (not arguments.no_compile)
    variants += [("fp16", False, True)] * bool(importlib.util.find_spec("torchvision"))
    for precision, compiled, on_device in variants:
        plan = Encoder(
            spec=replace(spec, precision=precision), on_gpu=True, batch_size=arguments.batch_size, compile=compiled
        )
        runtime = replace(plan, threads=torch.get_num_threads()).start()
        images = list(map(replace(decoder, leave_jpegs=True), jpegs)) if on_device else pixels
        work, start = images * (runtime.batch_size // len(images)), time.perf_counter()
        # Check every batch, because a race between CUDA streams would corrupt only those that overlap.
        cosine = (l2_normalise(runtime(work)).reshape(-1, *reference.shape) * reference).sum(axis=2).min()
        first_call, done, start = time.perf_counter() - start, 0, time.perf_counter()
        while time.perf_counter() - start < arguments.seconds:
            done += len(runtime(work))
        yield {
            "encoder alone": precision + ", compiled" * compiled + ", from JPEG bytes" * on_device,
            "images/s": f"{done / (time.perf_counter() - start):,.0f}",
            "first call s": f"{first_call:.1f}",
            "least cosine to CPU fp32": f"{cosine:.5f}",
            "check": "ok" if cosine >= LEAST_COSINE[precision] else "FAILED",
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=5, help="for each variant of the encoder")
    parser.add_argument("--images", type=int, default=200_000, help="for the whole job; 0 leaves it out")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="run the same code on a CPU, with a tiny model")
    arguments = parser.parse_args()
    kind, why_not = usable_gpu()
    if why_not and not arguments.rehearse:
        sys.exit(f"no usable GPU ({why_not}); --rehearse runs the same code on the CPU")
    print(torch.cuda.get_device_name() if kind == CUDA else kind, inputs.hardware(), sep="; ")
    with tempfile.TemporaryDirectory() as scratch:
        model = inputs.random_siglip(Path(scratch, "model"), near_free=arguments.rehearse)
        rows = list(encoder_rows(model, arguments))
        print(tabulate(rows, "keys", "github", disable_numparse=True), flush=True)
        if arguments.images and importlib.util.find_spec("ray"):
            torch.cuda.empty_cache()
            shards = inputs.write_shards(
                Path(scratch, "shards"), inputs.jpegs(min(arguments.images, SHARD)), arguments.images // SHARD
            )
            job = measure.ours(model, shards, "--batch-size", arguments.batch_size)
            print(f"From JPEG shards to Parquet: {job.rate:,.0f} images/s, after {job.start_up:.0f} s of start-up")
    sys.exit(any(row["check"] != "ok" for row in rows))


if __name__ == "__main__":
    main()
