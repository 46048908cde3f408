"""Two nodes on this machine, started with `ray start`. The worker offers a GPU that is only a count."""

import contextlib
import os
import shutil
import sys
import tempfile
import types
from pathlib import Path

import pytest

import gric_ray
from gric_ray import Settings
from gric_ray.engine.cluster import autoscaling, resources, session
from tests.engine.test_faults import as_undisturbed, copy_with_faults
from tests.support import data, processes, services
from tests.support.data import ROOT, SHARED, assert_same_scores
from tests.support.servers import recording_proxy

RAY = Path(sys.executable).with_name("ray")
# The `ray` command, able to join a second node without trading 127.0.0.1 for the machine's outward address.
RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
main()
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    home, private = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("private")
    # With this file in its home folder, the head does not ask cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    port, dashboard = processes.free_port(), processes.free_port()
    hide = [*processes.OWN_MOUNTS, "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', private]
    can_hide = processes.can_mount()
    with contextlib.ExitStack() as stack:
        sink, _ = stack.enter_context(recording_proxy())
        environment = os.environ | {
            "HOME": str(home),
            "PATH": f"{RAY.parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_REPORT_URL": sink,  # `ray start` reports even that reporting is off
            "RAY_health_check_period_ms": "1000",
        }

        def start(*options, prefix=()):
            log = stack.enter_context(tempfile.NamedTemporaryFile("w"))
            command = [
                *prefix,
                sys.executable,
                "-c",
                RAY_ON_LOOPBACK,
                "start",
                "--block",
                "--node-ip-address=127.0.0.1",
                "--num-cpus=1",
                *options,
            ]
            command += ["--object-store-memory=300000000", "--min-worker-port=0", "--max-worker-port=0"]
            command.append(f"--dashboard-agent-listen-port={processes.free_port()}")
            node = stack.enter_context(processes.started(command, env=environment, stdout=log, stderr=log))
            processes.wait_until(lambda: "Ray runtime started" in Path(log.name).read_text(), node)
            return node

        temporary = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        ports = [f"--port={port}", f"--dashboard-port={dashboard}", f"--ray-client-server-port={processes.free_port()}"]
        start("--head", "--num-gpus=0", f"--temp-dir={temporary}", *ports)
        # In a shared folder, each node would delete the job's code to unpack it again.
        own = f"--temp-dir={stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))}"
        worker = start(f"--address=127.0.0.1:{port}", "--num-gpus=1", own, prefix=hide if can_hide else ())
        yield types.SimpleNamespace(
            address=f"127.0.0.1:{port}",
            dashboard=f"http://127.0.0.1:{dashboard}",
            worker=worker,
            private=private if can_hide else None,
            environment=environment,
        )


def test_a_submitted_job_reads_from_and_writes_to_s3(nodes, reference, images, settings, s3, tmp_path):
    for name in ("gric_ray", "jobs"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    root, model = s3.upload(images, "cluster"), s3.upload(Path(settings.model), "model")
    lexicon = s3.upload(Path(settings.lexicon).parent, "words") + "/words.txt"
    s3.fs.pipe("bucket/cluster/new/broken.png", b"not an image")
    job = [
        "jobs/fit_and_score.py",
        "--id",
        f"{root}/id",
        "--score",
        f"new={root}/new",
        "--out",
        "s3://bucket/submitted",
    ]
    job += ["--model", model, "--lexicon", lexicon, "--precision", "fp32", "--batch-size", "16", "--actors", "1:2"]
    command = [RAY, "job", "submit", "--address", nodes.dashboard, "--working-dir", tmp_path, "--", *job]
    code, out, err = processes.finished([*command, "--gpus-per-actor", "0.5"], env=nodes.environment)
    assert code == 0, out + err

    result = gric_ray.Result("s3://bucket/submitted")
    assert (result.run["encoding"]["device"], result.errors("new")["id"].to_pylist()) == ("cpu", ["broken.png"])
    assert "Ray sees a GPU that torch cannot use" in out
    for name in ("id", "new"):
        found, expected = (r.scores(name).sort_by("id") for r in (result, reference))
        assert (found["id"], found["is_ood"]) == (expected["id"], expected["is_ood"])
        assert found["ood_score"].to_pylist() == pytest.approx(expected["ood_score"].to_pylist(), rel=1e-3)


def test_a_path_that_the_worker_cannot_see_is_refused(nodes, reference, images):
    if nodes.private is None:
        pytest.skip("this machine cannot give the worker a disk of its own")
    command = [*processes.GRIC_RAY, "score", reference.folder, f"new={images / 'new'}", "--address", nodes.address]
    code, _, err = processes.finished([*command, "--out", nodes.private / "out"], env=nodes.environment)
    assert (code, len(err.splitlines())) == (1, 1)
    assert "other nodes of this cluster cannot see; use a URL" in err


def test_a_service_answers_through_the_clusters_proxy(nodes, reference, tmp_path):
    flags = "--address", nodes.address, "--gpus-per-actor=0", "--out", tmp_path / "live"
    image = data.strays(1)["000.png"]
    with services.serving(reference.folder, *flags, env=nodes.environment) as (process, client):
        answers = client.post(image).json()
        assert client.request("GET", "/-/healthz").ok
        code, _, err = services.stop(process)
    assert code == 0, err
    (expected,) = gric_ray.Scorer.load(reference.folder).score(image).to_pylist()
    assert {name: answers[0][name] for name in expected} == pytest.approx(expected)
    assert services.logged(tmp_path / "live") == services.as_logged(answers)


def test_a_node_killed_in_mid_job_changes_nothing(nodes, reference, images, tmp_path):
    """It leaves a cluster of one CPU, on which the job must finish."""
    sets = {name: copy_with_faults(images, tmp_path / name, {9: "gated"}) for name in ("a", "b")}
    for folder in sets.values():
        (folder / "gate.txt").touch()
    command = [*processes.GRIC_RAY, "score", reference.folder, *(f"{name}={folder}" for name, folder in sets.items())]
    with processes.started(
        [*command, "--address", nodes.address, "--gpus-per-actor=0", "--out", tmp_path / "out"], env=nodes.environment
    ) as job:
        processes.wait_until(lambda: len(list(tmp_path.glob("*/waiting-*"))) == 2, job)
        waiting = {int(path.stem.removeprefix("waiting-")) for path in tmp_path.glob("*/waiting-*")}
        assert waiting & {process.pid for process in processes.family(nodes.worker)}
        processes.kill_family(nodes.worker)
        for folder in sets.values():
            (folder / "gate.txt").unlink()
        _, err = job.communicate(timeout=240)
    assert job.returncode == 0, err
    for name in sets:
        assert_same_scores(as_undisturbed(gric_ray.Result(tmp_path / "out").scores(name)), reference.scores("new"))


def test_a_job_says_what_it_waits_for_and_then_gives_up(nodes, images, settings, tmp_path):
    """After the test above, which killed the node with the GPU."""
    command = [*processes.GRIC_RAY, "embed", f"x={images / 'new'}", "--model", settings.model, "--out", tmp_path]
    command += ["--address", nodes.address, "--gpus-per-actor=1", "--stall-timeout=4"]
    processes.kill_family(nodes.worker)
    code, _, err = processes.finished(command, env=nodes.environment)
    awaited = "a node with a free CPU and GPU (the cluster has 1 CPUs, 1 free; 0 GPUs, 0 free)"
    assert code == 1
    assert f"Waiting for {awaited}" in err
    assert err.splitlines()[-1].startswith(f"gric-ray: gave up after 4 s (--stall-timeout) of waiting for {awaited}")


def test_an_address_with_no_cluster_fails_at_once():
    with pytest.raises(gric_ray.InputError, match=r"no Ray cluster at 127\.0\.0\.1"):
        session._connect(f"127.0.0.1:{processes.free_port()}")


def test_a_cluster_with_no_workers_is_asked_for_gpus_and_the_pool_grows(settings, tmp_path):
    """The job is held until two encoders have an image in hand. The nodes' GPUs are only a count."""
    if not (isolated := SHARED / "tools/loopback-only").exists():
        pytest.skip("Ray's autoscaler may ask cloud metadata addresses, and ../shared/tools/loopback-only is absent")
    png = data.encoded(data.picture((9, 99, 199), 0))
    source = data.write_folder(tmp_path / "in", {f"{n}-gated.png": png for n in range(800)} | {"gate.txt": b""})
    command = [isolated, sys.executable, "-m", "tests.support.growing", '{"CPU": 1, "GPU": 1}', 2, *processes.GRIC_RAY]
    command += ["embed", f"x={source}", "--model", settings.model, "--out", tmp_path / "out", "--actors", 2]
    with processes.started(command, cwd=ROOT) as job:
        processes.wait_until(lambda: len(list(source.glob("waiting-*"))) == 2, job)
        (source / "gate.txt").unlink()
        _, err = job.communicate(timeout=240)
    assert job.returncode == 0, err
    run = gric_ray.Result(tmp_path / "out").run
    assert [run["encoding"][key] for key in ("images", "actors", "device")] == [800, 2, "cpu"]
    assert "Ray sees a GPU that torch cannot use" in err


GIB = 1 << 30


@pytest.mark.parametrize(
    ("machines", "options", "expected"),
    [
        ([(1, 0, 8)], {}, (1, 1, 1, 0)),
        ([(2, 0, 16)], {}, (2, 2, 1, 0)),
        ([(8, 0, 8)], {}, (4, 4, 2, 0)),
        ([(8, 0, 64)], {"actors": "2"}, (2, 2, 4, 0)),
        ([(2, 0, 16)], {"actors": "9"}, (2, 9, 1, 0, 9)),
        ([(0, 0, 8), (48, 4, 128)], {"actors": "32"}, (4, 32, 1, 1, 32)),
        ([(0, 0, 8), (64, 0, 256)], {}, (16, 16, 4, 0)),
        ([(1, 1, 8)], {}, (1, 1, 0, 1)),
        ([(0, 0, 8), (48, 4, 128)], {"gpus_per_actor": 0.5}, (8, 8, 1, 0.5)),
        ([(0, 0, 8), (48, 4, 128)], {"actors": "4:32"}, (4, 32, 1, 1)),
    ],
)
def test_the_pool_sizes_itself(machines, options, expected):
    nodes = [{"CPU": cpus, "GPU": gpus, "memory": memory * GIB} for cpus, gpus, memory in machines]
    machine, settings = resources.Cluster(tuple(nodes)), Settings(**options)
    pool = machine.plan_pool(settings, gpus=machine.gpu_share(settings), weight_bytes=800 << 20)
    assert pool == resources.Pool(*expected)


def test_the_pool_knows_how_large_the_cluster_can_get():
    head, node = {"CPU": 0}, {"CPU": 48, "GPU": 4, "memory": 128 * GIB}
    assert resources.Cluster((head,), possible=(node,) * 8).gpu_share(Settings()) == 1
    growing = resources.Cluster((head, node), possible=(node,) * 8)
    assert growing.plan_pool(Settings(), gpus=1, weight_bytes=GIB) == resources.Pool(4, 32, 1, 1)
    alone = resources.Cluster((node,), local=True)
    assert alone.plan_pool(Settings(actors=32), gpus=1, weight_bytes=GIB) == resources.Pool(4, 4, 1, 1)
    with pytest.raises(gric_ray.InputError, match="no node type of this cluster has one"):
        resources.Cluster((head,), possible=({"CPU": 8},)).gpu_share(Settings(gpus_per_actor=1))


def test_a_cluster_is_asked_for_no_more_than_it_can_grant(monkeypatch):
    requests = []
    monkeypatch.setattr("ray.cluster_resources", lambda: {"GPU": 4})
    monkeypatch.setattr("ray.autoscaler.sdk.request_resources", lambda bundles=(): requests.append(list(bundles)))
    monkeypatch.setattr(autoscaling, "possible_workers", lambda: ({"CPU": 48, "GPU": 4},) * 3)
    with autoscaling.requesting_resources(64, {"GPU": 0.5}):
        processes.wait_until(lambda: requests)
    assert (requests[0], requests[-1]) == ([{"GPU": 0.5}] * 24, [])
