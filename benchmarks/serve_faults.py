"""Sends a service many requests, a tenth of them bad, while a replica is killed and its detector is replaced.

It checks every answer against a Scorer, checks that the log has each answered image once, and prints the memory.
FIRST and SECOND are the output folders of two fits.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import gric_ray
from benchmarks import inputs
from benchmarks.service_client import serving
from gric_ray.results.folder import ResultFolder
from gric_ray.results.same_fit import fit_digest

CLIENTS, STAGES, MAX_BODY_BYTES = 16, 10, 1_000_000
KILL_STAGE, REPLACE_STAGE = 2, 5
PROCESSES = ("gric-ray:encoder", "gric-ray:ingress")


def bad_bodies(good):
    return [b"", b"<html>", b"/etc/passwd", good[: len(good) // 2], good[:20], bytes(MAX_BODY_BYTES + 1)]


def outcome(status, body, expected):
    """Name what a request got. `expected` has its right row for each detector."""
    if status != 200:
        return f"{status} {body['error'][:40]}"
    row, right = body[0], expected[body[0]["detector"]]
    if row["error"] or right["error"]:
        return "the right error" if row["error"] == right["error"] else f"WRONG: {row['error']}"
    is_right = row["is_ood"] == right["is_ood"] and abs(row["ood_score"] - right["ood_score"]) < 1e-3
    return f"the right score from {row['detector']}" if is_right else "WRONG score"


def logged_ids(out):
    folder, result = ResultFolder.finished(out), gric_ray.Result(out)
    tables = [table for one in (folder, *folder.history()) for some in one.result_sets for table in some.tables(["id"])]
    tables += [result.errors(name) for name in folder.manifest.listed]
    return Counter(id_ for table in tables for id_ in table["id"].to_pylist())


def megabytes(service, name):
    return sum(process.memory_info().rss for process in service.processes(name)) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first")
    parser.add_argument("second")
    parser.add_argument("images", type=Path)
    parser.add_argument("--requests", type=int, default=2000)
    arguments, chance = parser.parse_args(), random.Random(0)
    first, second = map(gric_ray.Detector.load, (arguments.first, arguments.second))
    good = [path.read_bytes() for path in chance.sample(sorted(arguments.images.rglob("*.jpg")), 100)]
    bodies = [*good, *bad_bodies(good[0])]
    rows = {fit_digest(one): gric_ray.Scorer.load(one).score(bodies).to_pylist() for one in (first, second)}
    order = [chance.randrange(*((100, len(bodies)) if n % 10 == 0 else (100,))) for n in range(arguments.requests)]
    outcomes, answered = Counter(), Counter()
    with tempfile.TemporaryDirectory() as top, ThreadPoolExecutor(CLIENTS) as pool:
        first.save(f"{top}/detector")
        with serving(f"{top}/detector", "--out", f"{top}/log", "--max-body-bytes", MAX_BODY_BYTES) as service:
            for stage, numbers in enumerate(np.array_split(order, STAGES)):
                started, answers = time.perf_counter(), pool.map(lambda n: service.post(bodies[n]), numbers)
                time.sleep(0.2)
                if stage == KILL_STAGE:
                    service.processes(PROCESSES[0])[0].kill()
                if stage == REPLACE_STAGE:
                    second.save(f"{top}/detector")
                for number, (status, body) in zip(numbers, answers, strict=True):
                    outcomes[outcome(status, body, {name: some[number] for name, some in rows.items()})] += 1
                    answered.update([body[0]["id"]] if status == 200 else [])
                memory = ", ".join(f"{name} {megabytes(service, name):.0f} MB" for name in PROCESSES)
                rate = len(numbers) / (time.perf_counter() - started)
                print(f"{outcomes.total()} requests, {rate:.1f} a second: {memory}", flush=True)
        is_once = logged_ids(f"{top}/log") == answered and set(answered.values()) == {1}
    print(inputs.hardware(), *(f"{count:6} {name}" for name, count in outcomes.most_common()), sep="\n")
    print(f"The log {'holds' if is_once else 'DOES NOT hold'} each of the {len(answered)} answered images once.")


if __name__ == "__main__":
    main()
