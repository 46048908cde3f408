"""Runs gric-ray or a baseline in a subprocess, and measures its speed and memory."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq

from gric_ray.data.rows import l2_normalise


@dataclass
class Measurement:
    start_up: float  # seconds until the model takes its first image
    rate: float  # images a second, after start-up
    wall: float
    memory: float  # peak bytes of the process and all its children
    embeddings: np.ndarray  # of unit length, in the order of the file names


def watch(command, *, children=True):
    """Run a command. Returns its start time, its duration in seconds, and its peak memory in bytes."""
    with tempfile.TemporaryFile("w+") as log:
        started, peak = time.time(), 0
        process = psutil.Popen([str(word) for word in command], stdout=log, stderr=log)
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                code = process.wait(4 if children else 0.05)
                break
            with contextlib.suppress(psutil.Error):
                if children:  # PSS counts shared pages once
                    peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(True)]))
                else:
                    peak = max(peak, process.memory_info().rss)
        if code:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-3000:]}")
    return started, time.time() - started, peak


def peer(name, model, images, prepared):
    """Measure a baseline from `peers.py`. Only its later half of batches is timed, to skip warm-up and prefetching."""
    with tempfile.TemporaryDirectory() as out:
        started, wall, memory = watch([sys.executable, "-m", "benchmarks.peers", name, model, images, out, prepared])
        batches = sorted((dict(np.load(path)) for path in Path(out).glob("*.npz")), key=lambda b: b["times"][1])
    half = len(batches) // 2
    since = batches[half - 1]["times"][1] if half else batches[0]["times"][0]
    rate = sum(len(batch["names"]) for batch in batches[half:]) / (batches[-1]["times"][1] - since)
    names, vectors = (np.concatenate([batch[key] for batch in batches]) for key in ("names", "vectors"))
    return Measurement(batches[0]["times"][0] - started, rate, wall, memory, l2_normalise(vectors[np.argsort(names)]))


def ours(model, images, flags=()):
    """Measure `gric-ray embed`. Every image is timed, from the first actor's start to the last Parquet file."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "gric_ray", "embed", f"x={images}", "--model", model, "--out", out, *flags]
        started, wall, memory = watch(command)
        encoding = json.loads(Path(out, "run.json").read_text())["encoding"]
        column = pq.read_table(f"{out}/embeddings/set=x").sort_by("id")["embedding"].combine_chunks()
    vectors = l2_normalise(column.flatten().to_numpy().reshape(len(column), -1))
    return Measurement(encoding["started_at"] - started, encoding["images_per_second"], wall, memory, vectors)
