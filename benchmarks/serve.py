"""Compares a Scorer and the service with a batch job and with plain transformers: scores, latency and throughput.

DETECTOR is the output folder of a fit, and IMAGES a folder of image files. The contenders take turns, because a shared
machine's speed drifts.
"""

import argparse
import contextlib
import io
import random
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import gric_ray
from benchmarks import inputs
from benchmarks.peers import processor_of
from benchmarks.service_client import serving
from gric_ray.models.checkpoints import checkpoint_of

CLIENTS = 16
REST_SECONDS = 0.3  # between two timed calls, for the threads of the first to stop spinning


def plain_transformers(spec):
    """Return a function from a file's bytes to its embedding. int8 is PyTorch's dynamic quantisation."""
    from transformers import AutoModel

    folder = checkpoint_of(spec).folder
    processor, model = processor_of(folder), AutoModel.from_pretrained(folder).eval()
    if spec.precision == "int8":
        with warnings.catch_warnings(action="ignore"):
            model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    elif spec.precision == "bf16":
        model = model.bfloat16()

    @torch.inference_mode()
    def embed(data):
        pixels = processor(Image.open(io.BytesIO(data)).convert("RGB"), return_tensors="pt")["pixel_values"]
        return model.get_image_features(pixels.to(model.dtype))

    return embed


@contextlib.contextmanager
def logging_service(detector):
    with tempfile.TemporaryDirectory() as log, serving(detector, "--out", log) as service:
        yield service


def latencies(contenders, files):
    """Time each contender on each file, in a random order. Returns the milliseconds by contender."""
    found = {name: [] for name in contenders}
    for data in files:
        for name in random.sample(list(contenders), len(contenders)):
            time.sleep(REST_SECONDS)
            started = time.perf_counter()
            contenders[name](data)
            found[name].append(1000 * (time.perf_counter() - started))
    return {name: np.array(times[1:]) for name, times in found.items()}


def batch_job(detector, images):
    """Return a job's scores, and its images a second from the first encoder's start to the last embedding."""
    with tempfile.TemporaryDirectory() as out:
        result = gric_ray.score(detector, {"x": images}, out=out, settings=gric_ray.Settings(ignore_labels=True))
        return result.scores("x").to_pylist(), result.run["encoding"]["images_per_second"]


def under_load(service, files):
    """Return the service's rows, and its images a second."""
    with ThreadPoolExecutor(CLIENTS) as pool:
        started = time.perf_counter()
        rows = list(pool.map(service.row, files))
        return rows, len(files) / (time.perf_counter() - started)


def agreement(rows, expected):
    pairs = list(zip(rows, expected, strict=True))
    scores = [name for name in expected[0] if name.startswith("score_") or name in ("ood_score", "p_value")]
    worst = max(abs(row[name] - right[name]) for row, right in pairs for name in scores)
    other_flags = sum(row["is_ood"] != right["is_ood"] for row, right in pairs)
    return f"scores differ from the job's by at most {worst:.2g}, and {other_flags} of {len(pairs)} flags differ"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector")
    parser.add_argument("images", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="of the job and the service, on all images")
    parser.add_argument("--singles", type=int, default=60, help="how many images to time one at a time")
    arguments = parser.parse_args()
    scorer = gric_ray.Scorer.load(arguments.detector)
    spec = scorer.detector.encoder
    print(f"{inputs.hardware()}; {spec}")
    if arguments.singles:
        files = [path.read_bytes() for path in sorted(arguments.images.rglob("*.*"))[: arguments.singles + 1]]
        with logging_service(arguments.detector) as service:
            contenders = {"transformers": plain_transformers(spec), "Scorer": scorer.score, "HTTP": service.row}
            times = latencies(contenders, files)
        for name, values in times.items():
            print(f"One image, {name}: median {np.median(values):.1f} ms, 90% {np.quantile(values, 0.9):.1f} ms")
        print(f"HTTP adds a median of {np.median(times['HTTP'] - times['Scorer']):.1f} ms", flush=True)
    for _ in range(arguments.rounds):  # each has a service of its own, since an idle one would slow the job down
        expected, job_rate = batch_job(arguments.detector, arguments.images)
        files = [(arguments.images / row["id"]).read_bytes() for row in expected]
        with logging_service(arguments.detector) as service:
            rows, rate = under_load(service, files)
        print(f"Job {job_rate:.2f} images/s, {CLIENTS} clients {rate:.2f}: {rate / job_rate:.0%}", flush=True)
    if arguments.rounds:
        print(f"Service: {agreement(rows, expected)}")
        print(f"Scorer: {agreement(scorer.score(files).to_pylist(), expected)}")


if __name__ == "__main__":
    main()
