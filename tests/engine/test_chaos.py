"""A job on a failing store loses workers and its driver at drawn moments, and must end as an undisturbed one does.

GRIC_RAY_FAULT_SEEDS=0:100 runs other seeds.
"""

import contextlib
import functools
import itertools
import os
import random
import signal
from collections import Counter

import psutil
import pyarrow as pa
import pytest

import gric_ray
from gric_ray.io import files, tables
from tests.support import data, folders, processes
from tests.support.data import assert_same_scores

SEEDS = range(*map(int, os.environ.get("GRIC_RAY_FAULT_SEEDS", "1:2").split(":")))
FAULTS = ("500", "SlowDown", "drop", "cut")
OURS = ("ray::MapWorker", "ray::Read", "ray::Write", "ray::AttemptTracker", "ray::_")


def counts_as_a_step(request):
    """Fetches of single images, and heartbeats, would crowd out the moments that matter."""
    return b".png " not in request and b".beat " not in request


class Scenario:
    """The folder starts empty, or with an earlier day's result, whose trusted set has changed since."""

    def __init__(self, s3, tmp_path_factory, settings, *, from_earlier):
        folder = tmp_path_factory.mktemp("chaos")
        self.s3, self.root, self.start = s3, f"s3://bucket/chaos-{from_earlier}", folder / "start"
        inputs, new = data.write_folder(folder / "in/id", data.colours(15)).parent, data.strays(200)
        data.write_tar(inputs / "tars/0.tar", new | {"bad.png": b"?"})
        data.write_tar(inputs / "tars/1.tar.gz", new)
        data.write_parquet(inputs / "new.parquet", {"image": list(new.values())}, row_group_size=50)
        s3.upload(inputs, f"chaos-{from_earlier}/in")
        self.command = [*processes.GRIC_RAY, "run", "--id", f"{self.root}/in/id", "--model", settings.model]
        self.command += ["--lexicon", settings.lexicon, "--precision", "fp32"]
        self.command += ["--score", f"tars={self.root}/in/tars/*", "--score", f"table={self.root}/in/new.parquet"]
        self.start.mkdir()
        if from_earlier:
            sets = {"monday": f"{self.root}/in/tars/0.tar", "tars": f"{self.root}/in/tars/0.tar"}
            with folders.encoding_in_process():
                gric_ray.run(f"{self.root}/in/id", score=sets, out=self.start, settings=settings)
            files.remove(f"{self.root}/in/id/red/000.png")
            files.write(f"{self.root}/in/id/red/more.png", data.colours(1, 50)["red/050.png"])
        self.clean, steps = self.fresh("clean"), []
        with s3.relay.spoiling(steps.append):
            code, _, err = processes.finished([*self.command, "--out", self.clean])
        assert code == 0, err
        self.steps = sum(map(counts_as_a_step, steps))

    def fresh(self, name):
        return self.s3.upload(self.start, f"{self.root.removeprefix('s3://bucket/')}/{name}")

    def attempt(self, out, draw, done, *, kills_driver):
        step, jobs = itertools.count(), []
        last = draw.randrange(self.steps) if kills_driver else None
        blows = set(draw.sample(range(self.steps), 12))

        def strike(request):
            number = next(step) if counts_as_a_step(request) else -1
            if number == last:
                jobs[0].kill()
            elif number in blows and done["workers"] < 3:
                done["workers"] += kill_a_worker(jobs[0], draw)
            fault = draw.choice(FAULTS) if draw.random() < 0.03 else None
            done["store errors"] += bool(fault)
            return fault

        with self.s3.relay.spoiling(strike), processes.started([*self.command, "--out", out]) as job:
            jobs.append(job)
            everyone = set()
            processes.wait_until(lambda: everyone.update(processes.family(job)) or job.poll() is not None)
            for orphan in everyone:
                with contextlib.suppress(psutil.NoSuchProcess):
                    orphan.kill()
            assert job.returncode in (0, -signal.SIGKILL * kills_driver), job.stderr.read()
        done["drivers"] += job.returncode != 0
        return job.returncode == 0


def kill_a_worker(job, draw):
    with contextlib.suppress(psutil.Error, IndexError):
        draw.choice([p for p in processes.family(job) if " ".join(p.cmdline()).startswith(OURS)]).kill()
        return 1
    return 0


@pytest.fixture(scope="module")
def scenario_for(local_ray, s3, settings, tmp_path_factory):
    return functools.cache(functools.partial(Scenario, s3, tmp_path_factory, settings))


def stored(folder, kind, name):
    parts = list(tables.read_parts(f"{folder}/{kind}/set={name}"))
    return pa.concat_tables(parts).sort_by("id").to_pylist() if parts else []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_disturbed_job_ends_as_a_clean_one(scenario_for, seed, record_property):
    scenario, draw, done = scenario_for(from_earlier=seed % 2 == 1), random.Random(seed), Counter()
    out = scenario.fresh(seed)
    if not scenario.attempt(out, draw, done, kills_driver=True):
        assert scenario.attempt(out, draw, done, kills_driver=False)
    record_property("faults", dict(done))

    (entries, expected_entries) = (sorted(files.sizes(f"{folder}/history")) for folder in (out, scenario.clean))
    assert entries == expected_entries
    for inside in ("", *(f"/history/{entry}" for entry in entries)):
        found, expected = (gric_ray.Result(folder + inside) for folder in (out, scenario.clean))
        assert found.run["sets"].keys() == expected.run["sets"].keys()
        for name, record in expected.run["sets"].items():
            for key in ("listed", "scored", "failed", "flagged"):
                assert found.run["sets"][name][key] == record[key]
            assert_same_scores(found.scores(name), expected.scores(name))
            for kind in ("embeddings", "errors", "set-aside"):
                assert stored(found.folder, kind, name) == stored(expected.folder, kind, name)
