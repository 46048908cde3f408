"""Times `fit` and `export` on generated images and embeddings, and records the peak memory of every process."""

import argparse
import contextlib
import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tabulate import tabulate

from benchmarks import inputs

CLASSES, ROWS_A_FILE, IMAGES_A_TAR, PICTURES = 100, 16_000, 10_000, 20_000


def write_embeddings(folder, rows, dimensions):
    random = np.random.default_rng(0)
    centres = random.normal(size=(CLASSES, dimensions)).astype(np.float32)
    for first in range(0, rows, ROWS_A_FILE):
        labels = random.integers(CLASSES, size=min(ROWS_A_FILE, rows - first))
        vectors = centres[labels] + random.standard_normal((len(labels), dimensions), np.float32)
        ids = [f"{label}/{first + row:09}.jpg" for row, label in enumerate(labels)]
        column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), dimensions)
        table = pa.table({"id": ids, "label": labels, "embedding": column})
        pq.write_table(table, folder / f"{first:09}.parquet", use_dictionary=False)


def write_images(folder, count, layout):
    """Write 32 px PNGs in class folders, one flat folder or tars. In folders, repeated pictures are hard links."""
    random, pictures = np.random.default_rng(0), []
    for _ in range(min(count, PICTURES)):
        pictures.append(io.BytesIO())
        Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((32, 32), 0).save(
            pictures[-1], "PNG"
        )

    def name(number):
        return f"{number:08}.png" if layout == "flat" else f"{number % CLASSES}/{number:08}.png"

    if layout == "tars":
        for first in range(0, count, IMAGES_A_TAR):
            with tarfile.open(folder / f"{first:09}.tar", "w") as tar:
                for number in range(first, min(first + IMAGES_A_TAR, count)):
                    member, data = tarfile.TarInfo(name(number)), pictures[number % PICTURES].getvalue()
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        return
    for number in range(count):
        if number < PICTURES:
            (folder / name(number)).parent.mkdir(exist_ok=True)
            (folder / name(number)).write_bytes(pictures[number].getvalue())
        else:
            os.link(f"{folder}/{name(number % PICTURES)}", f"{folder}/{name(number)}")


def made(folder, write):
    """Return `folder`, first filling it with `write` if it does not exist, so that later runs reuse the inputs."""
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        write(unfinished)
        unfinished.rename(folder)
    return folder


def role(process):
    title = " ".join(process.cmdline())
    if title.startswith("ray::MapWorker"):
        return "encoder"
    return "worker" if title.startswith("ray::") or "default_worker" in title.split(" --")[0] else "Ray"


def watch(words, checkout):
    """Run a gric-ray command. Returns its start time, its seconds, and the largest peak RSS in MB by process role."""
    command, peaks, roles = [sys.executable, "-m", "gric_ray", *map(str, words)], {}, {}
    with tempfile.TemporaryFile("w+") as log:
        started, environment = time.time(), os.environ | {"PYTHONPATH": str(checkout)}
        driver = psutil.Popen(command, cwd=checkout, env=environment, stdout=log, stderr=log)
        family, looked = [], 0
        while driver.poll() is None:
            if time.time() - looked > 2:
                with contextlib.suppress(psutil.Error):
                    family, looked = driver.children(recursive=True), time.time()
                    roles |= {p.pid: role(p) for p in family if roles.get(p.pid) != "encoder" and p.cmdline()}
            for process in (driver, *family):
                with contextlib.suppress(OSError, IndexError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[process.pid] = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
            time.sleep(0.1)
        if driver.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-3000:]}")
    by_role = defaultdict(float)
    for pid, peak in peaks.items():
        name = "driver" if pid == driver.pid else roles.get(pid, "Ray")
        by_role[name] = max(by_role[name], peak)
    return started, time.time() - started, by_role


def measure(source, count, checkout, flags, again):
    with tempfile.TemporaryDirectory(dir=source.parent) as out:
        job = ["fit", "--id", source, "--out", out, *flags]
        started, seconds, peaks = watch(job, checkout)
        run = json.loads(Path(out, "run.json").read_text())
        assert run["sets"]["id"]["scored"] == count
        _, exporting, export = watch(["export", out, "--to", f"{out}/flagged.csv"], checkout)
        row = {
            "input": source.name,
            "checkout": checkout.name,
            "first image s": run["encoding"]["started_at"] - started if "encoding" in run else None,
            "job s": seconds,
            "export s": exporting,
            "µs a row": 1e6 * (seconds + exporting) / count,
            **{f"{name} MB": peaks.get(name) for name in ("driver", "encoder", "worker", "Ray")},
            "export MB": export["driver"],
            "again s": watch(job, checkout)[1] if again else None,
        }
    print(row, {stage: round(spent, 1) for stage, spent in run["timings"].items()}, flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="*", default=[200_000, 2_000_000])
    parser.add_argument("--layout", choices=("classes", "flat", "tars"), default="classes")
    parser.add_argument("--rows", type=int, nargs="*", default=[2_000_000, 20_000_000], help="of embeddings")
    parser.add_argument("--dimensions", type=int, default=64)
    parser.add_argument("--checkouts", type=Path, nargs="+", default=[Path(__file__).parents[1]], help="run in turns")
    parser.add_argument("--again", action="store_true", help="also time the same command a second time")
    parser.add_argument("--data", type=Path, required=True, help="a folder for the generated inputs")
    arguments = parser.parse_args()
    data, layout, dimensions, jobs = arguments.data.resolve(), arguments.layout, arguments.dimensions, []
    if arguments.images:
        model = made(data / "model", lambda folder: inputs.random_siglip(folder, near_free=True, side=32))
        flags = ["--model", model, "--lexicon", "none", "--precision", "fp32"]
        few = made(data / "classes-100", lambda folder: write_images(folder, 100, "classes"))
        with tempfile.TemporaryDirectory() as out:  # an untimed run, to fill the model cache
            watch(["fit", "--id", few, "--out", out, *flags], arguments.checkouts[0].resolve())
        for n in arguments.images:
            jobs.append((made(data / f"{layout}-{n}", lambda to, n=n: write_images(to, n, layout)), n, flags))
    for n in arguments.rows:
        jobs.append((made(data / f"{dimensions}d-{n}", lambda to, n=n: write_embeddings(to, n, dimensions)), n, []))
    print(inputs.hardware(), flush=True)
    rows = [
        measure(source, count, checkout.resolve(), flags, arguments.again)
        for source, count, flags in jobs
        for checkout in arguments.checkouts
    ]
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
