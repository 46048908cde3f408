"""Measures `select`, `split` and `search`.

`picks` hides the labels of each benchmark of `suites.py`, audits a random nine tenths of its fit.parquet, and selects
three images a class. A nearest-centre classifier on those images' true labels is then tested on id_test.parquet, beside
ones on as many random images. It compares cosines, of the embeddings as they are and less the collection's mean.

`pairs` splits a copy of an audit with several seeds, and counts the known pairs of duplicates that a split parts. It
does so for the kept images, and with every image kept by a decision, since an audit drops one image of most pairs.

`scale` times each command on a copy of an audit of generated embeddings, and records its peak memory.
"""

import argparse
import csv
import json
import logging
import os
import shutil
import tempfile
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tabulate import tabulate

import gric_ray
from benchmarks import inputs
from benchmarks.scale import made, watch, write_embeddings
from benchmarks.suites import read
from gric_ray.data.embeddings.columns import embedding_array
from gric_ray.data.rows import l2_normalise
from gric_ray.engine.cluster.session import environment, session
from gric_ray.results.decisions import KEEP, DecisionLog
from gric_ray.results.folder import ResultFolder
from gric_ray.results.splitting.recipe import DEFAULT_RATIOS
from gric_ray.results.writer import FolderWriter

HEADLINE = ("grocery", "digits", "waste", "steel", "cifar10")
PICKS_PER_CLASS, RANDOM_DRAWS = 3, 50
CHECKOUT = Path(__file__).parents[1]


def accuracies(pool, test, picks):
    """Return the percentage of `test` that the picks' class centres get right, as it is and centred."""
    points, queries, classes = l2_normalise(pool.features), l2_normalise(test.features), np.unique(pool.labels[picks])
    found = []
    for mean in (0, points.mean(axis=0)):
        chosen = l2_normalise(points[picks] - mean)
        centres = l2_normalise([chosen[pool.labels[picks] == label].mean(axis=0) for label in classes])
        found.append(100 * np.mean(classes[((queries - mean) @ centres.T).argmax(axis=1)] == test.labels))
    return found


def selected(pool, count):
    """Return the rows that `select` picks from an audit of the pool without its labels."""
    with tempfile.TemporaryDirectory() as top:
        ids = [str(row) for row in range(len(pool))]
        pq.write_table(pa.table({"id": ids, "embedding": embedding_array(pool.features)}), f"{top}/pool.parquet")
        gric_ray.audit(f"{top}/pool.parquet", out=f"{top}/audit")
        return np.array(gric_ray.select(f"{top}/audit", count=count)["id"].to_pylist(), int)


def compare_picks(folder, seeds):
    fit, test = read(folder / "fit.parquet"), read(folder / "id_test.parquet")
    count, ours, random_ones = min(PICKS_PER_CLASS * len(set(fit.labels)), len(fit) // 2), [], []
    for random in map(np.random.default_rng, range(seeds)):
        pool = fit[random.permutation(len(fit))[: len(fit) * 9 // 10]]
        ours.append(accuracies(pool, test, selected(pool, count)))
        random_ones += [accuracies(pool, test, random.permutation(len(pool))[:count]) for _ in range(RANDOM_DRAWS)]
    (plain, centred), (plain_random, centred_random) = np.mean(ours, axis=0), np.mean(random_ones, axis=0)
    row = {"benchmark": folder.name, "picks": count, "random": plain_random, "select": plain}
    row |= {"gain": plain - plain_random, "centred: random": centred_random, "centred: select": centred}
    return row | {"centred: gain": centred - centred_random}


def picks(arguments):
    logging.getLogger("gric_ray").setLevel(logging.ERROR)
    root = arguments.shared / "data/embeddings"
    others = [folder for folder in sorted(root.glob("*/")) if folder.name not in HEADLINE]
    others = [folder for folder in others if len(set(read(folder / "fit.parquet").labels)) > 1]
    with environment(None), session(None):
        rows = [compare_picks(root / name, arguments.seeds) for name in HEADLINE]
        means = {key: np.mean([row[key] for row in rows]) for key in list(rows[0])[2:]}
        rows += [{"benchmark": "mean"} | means, *(compare_picks(folder, arguments.seeds) for folder in others)]
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))


def judge_splits(folder, known, seeds):
    """Return the worst figures over the seeds."""
    parted, points_off = [], []
    for seed in seeds:
        rows = gric_ray.split(folder, seed=seed).to_pylist()
        split_of = {row["id"]: row["split"] for row in rows}
        listed = [(a, b) for a, b in known if a in split_of and b in split_of]
        parted.append(sum(split_of[a] != split_of[b] for a, b in listed))
        totals, cells = Counter(row["label"] for row in rows), Counter((row["label"], row["split"]) for row in rows)
        points_off += [
            100 * abs(cells[label, name] / total - share)
            for label, total in totals.items()
            for name, share in DEFAULT_RATIOS.items()
        ]
    row = {"images": len(rows), "pairs": len(known), "pairs with both listed": len(listed)}
    return row | {"parted, mean": np.mean(parted), "parted, most": max(parted), "points off, most": max(points_off)}


def pairs(arguments):
    with open(arguments.pairs, newline="") as file:
        known = [(row["a"], row["b"]) for row in csv.DictReader(file)]
    rows = []
    for keeps_all in (False, True):
        with tempfile.TemporaryDirectory() as top:
            copy = shutil.copytree(arguments.audit, f"{top}/audit", ignore=shutil.ignore_patterns("assignments"))
            folder, kept = ResultFolder.open(copy), {"decision": KEEP, "time": datetime.now(UTC)}
            for result in folder.result_sets if keeps_all else ():
                decisions = [kept | {"id": id_} for table in result.tables(["id"]) for id_ in table["id"].to_pylist()]
                FolderWriter.add_decisions(folder, DecisionLog.of(result.images, decisions))
            rows.append(judge_splits(copy, known, range(arguments.seeds)))
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))


def scale(arguments):
    data, rows = arguments.data.resolve(), arguments.rows
    audit = data / f"audit-{rows}"
    if not (audit / "run.json").exists():
        source = made(data / f"collection-{rows}", lambda to: write_embeddings(to, rows, arguments.dimensions))
        watch(["audit", source, "--out", audit], CHECKOUT)
    example = pq.read_table(max(audit.glob("audit/*/*.parquet")), columns=["id"])["id"][-1].as_py()
    audited = sum(record["audited"] for record in json.loads((audit / "run.json").read_text())["audits"].values())
    print(f"{inputs.hardware()}; {audited:,} rows", flush=True)
    commands = {
        "split": ["split"],
        "split again": ["split"],
        "select 1,000": ["select", "--count", 1000],
        "search by example": ["search", "--like", example, "--count", 1000],
    }
    measured = []
    with tempfile.TemporaryDirectory(dir=data) as top:
        copy = shutil.copytree(audit, f"{top}/audit", copy_function=os.link)  # gric-ray never rewrites a file in place
        for name, (command, *flags) in commands.items():
            _, seconds, peaks = watch([command, copy, *flags, "--to", f"{top}/list.parquet"], CHECKOUT)
            listed = pq.read_metadata(f"{top}/list.parquet").num_rows
            measured.append({"command": name, "listed": listed, "seconds": seconds, "peak MB": peaks["driver"]})
    print(tabulate(measured, "keys", "github", floatfmt=".0f", intfmt=","))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("picks")
    command.add_argument("shared", type=Path, help="the folder that has data/embeddings")
    command.add_argument("--seeds", type=int, default=5)
    command.set_defaults(run=picks)
    command = commands.add_parser("pairs")
    command.add_argument("audit", type=Path, help="the folder of an audit of one set")
    command.add_argument("pairs", type=Path, help="a CSV file with the ids of each pair in the columns a and b")
    command.add_argument("--seeds", type=int, default=10)
    command.set_defaults(run=pairs)
    command = commands.add_parser("scale")
    command.add_argument("--data", type=Path, required=True, help="a folder that has audit-ROWS, or is to get it")
    command.add_argument("--rows", type=int, default=1_000_000)
    command.add_argument("--dimensions", type=int, default=768)
    command.set_defaults(run=scale)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
