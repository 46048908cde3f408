"""The whole service, on Ray Serve."""

import contextlib
import itertools
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

import gric_ray
from gric_ray import InputError, Settings
from gric_ray.cli import main
from gric_ray.engine.cluster.resources import Cluster, Pool
from gric_ray.engine.serve.application import plan_replicas
from gric_ray.results.layout import FolderLayout
from gric_ray.results.same_fit import fit_digest
from gric_ray.results.traffic.journal import waiting_files
from gric_ray.serving.application import build
from tests.engine.test_network import is_loopback
from tests.support import data, processes, services
from tests.support.servers import recording_proxy

GOOD = [*data.colours(7, 100).values(), *data.strays(6).values()]
BAD = [b"<html>", GOOD[0][:200], b"/etc/passwd"]


def test_requests_outlive_a_killed_replica_and_a_new_fit_and_are_logged_once(reference, tmp_path):
    first = reference.detector
    second = replace(first, methods=dict(reversed(first.methods.items())))
    expected = {fit_digest(one): gric_ray.Scorer.load(one).score(GOOD + BAD).to_pylist() for one in (first, second)}
    first.save(folder := tmp_path / "detector")
    (home := tmp_path / "home").mkdir()
    # None of the tests' own switches: the product must set them itself.
    kept = (name for name in os.environ if not name.startswith(("RAY_", "AWS_", "HF_")) and "proxy" not in name.lower())
    environment = {name: os.environ[name] for name in kept} | {"HOME": str(home), "no_proxy": "127.0.0.1,localhost"}

    with contextlib.ExitStack() as stack:
        proxy, asked = stack.enter_context(recording_proxy())
        environment |= {"http_proxy": proxy, "https_proxy": proxy}
        flags = "--out", tmp_path / "live", "--replicas", 2, "--max-body-bytes", 100_000
        process, client = stack.enter_context(services.serving(folder, *flags, env=environment))
        pool, numbers, answers = stack.enter_context(ThreadPoolExecutor(8)), itertools.count(), []

        def send(number):
            (row,) = client.post((GOOD + BAD)[number % 30]).json()
            right = expected[row["detector"]][number % 30]
            assert {name: row[name] for name in right} == pytest.approx(right)
            answers.append(row)

        def send_some(count, meanwhile):
            start, sent = len(answers), pool.map(send, itertools.islice(numbers, count))
            processes.wait_until(lambda: len(answers) > start + 10)
            meanwhile()
            list(sent)

        send_some(400, services.replicas(process, "encoder")[0].kill)
        while answers[-1]["detector"] != fit_digest(second):
            assert len(answers) < 20_000
            send_some(300, lambda: second.save(folder))
        assert client.post(bytes(100_001)).status_code == client.post(iter([bytes(60_000)] * 2)).status_code == 413

        processes.wait_until(lambda: len(services.replicas(process, "encoder")) == 2, process)
        assert not services.titled(process, "ProxyActor")
        sockets = []
        for member in processes.family(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets += member.net_connections("inet")
        assert [one for one in sockets if not all(map(is_loopback, filter(None, (one.laddr, one.raddr))))] == []
        send(0)
        code, out, err = services.stop(process)

    assert code == 0, err
    assert (asked, list(home.iterdir())) == ([], [])
    assert "ServeController" not in out
    assert all(f"Answering with the detector {name}" in err for name in expected)
    assert services.logged(tmp_path / "live") == services.as_logged(answers)
    assert waiting_files(FolderLayout(str(tmp_path / "live"))) == {}


def test_a_rayservices_application_needs_its_token_logs_to_a_store_and_outlives_its_ingress(reference, s3):
    """It is deployed as KubeRay does, from a config by its import path, and is removed with no call of ours."""
    reference.detector.save("s3://bucket/served/detector")
    args = {"detector": "s3://bucket/served", "out": "s3://bucket/served-log", "replicas": "1:2", "max_queue": 32}
    command = [sys.executable, "-m", "tests.support.rayservice", port := processes.free_port(), repr(args)]
    environment = os.environ | {"GRIC_RAY_TOKEN": "secret\n"}
    with processes.started(command, cwd=data.ROOT, env=environment, stdin=-1) as process:
        assert process.stdout.readline() == "running\n", process.communicate()
        client = services.Client(f"http://127.0.0.1:{port}", "secret")
        assert services.Client(client.url).post(GOOD[0]).status_code == 401
        answers = client.post(files=[("image", (f"{n}.png", one)) for n, one in enumerate(GOOD + BAD)]).json()
        processes.wait_until(lambda: waiting_files(FolderLayout(args["out"])), process)
        services.replicas(process, "ingress")[0].kill()
        answers += processes.wait_until(lambda: (answer := client.post(GOOD[1])).ok and answer.json(), process)
        _, err = process.communicate("stop\n", timeout=240)
    assert process.returncode == 0, err
    assert services.logged(args["out"]) == services.as_logged(answers)


def test_what_cannot_be_served_is_refused_before_ray_starts(reference, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("gric_ray.engine.cluster.session.session", None)
    monkeypatch.delenv("GRIC_RAY_TOKEN", raising=False)
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/run.json").write_text("{}")
    reference.detector.save(saved := tmp_path / "saved")
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        for words, message in [
            ([tmp_path], "no detector in"),
            ([saved, "--host", "0.0.0.0"], "needs a token"),
            ([saved, "--host", "", "--token", " "], "needs a token"),
            ([saved, "--port", taken.getsockname()[1], "--out", tmp_path / "new"], "Address already in use"),
            ([saved, "--port", 65536], "from 0 to 65535"),
            ([saved, "--max-queue", 0], "above 0"),
            ([saved, "--precision", "int8"], "the detector needs"),
            ([saved, "--out", saved], "the detector's own folder"),
            ([saved, "--out", reference.folder], "a detector was fitted in"),
            ([saved, "--out", tmp_path / "theirs"], "that gric-ray did not write"),
        ]:
            assert main(["serve", *map(str, words)]) == 1
            assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
    for args, message in [({}, "need a detector"), ({"port": 1}, "no option"), ({"detector": saved}, "needs a token")]:
        with pytest.raises(InputError, match=message):
            build(args)


@pytest.mark.parametrize(
    ("nodes", "is_local", "replicas", "gpus", "expected"),
    [
        ([{"CPU": 2}], True, None, 0, (1, 1, 2)),
        ([{"CPU": 18}], True, None, 0, (4, 4, 4)),
        ([{"CPU": 2}], True, "3", 0, (3, 3, 1)),
        ([{"CPU": 32, "GPU": 2}], True, None, 0.5, (4, 4, 8)),
        ([{}, {"CPU": 48}], False, None, 0, (1, 1, 4)),
        ([{"CPU": 2}, {"CPU": 2}], False, "2:6", 0, (2, 6, 2)),
        ([{"CPU": 2}], False, "2", 0, (2, 2, 1)),
        ([{}], False, "1:8", 1, (1, 8, 8)),
    ],
)
def test_the_replicas_fill_a_machine_and_leave_a_cluster_to_others(nodes, is_local, replicas, gpus, expected):
    assert plan_replicas(Cluster(tuple(nodes), is_local), Settings(actors=replicas), gpus) == Pool(*expected, gpus)
