import contextlib
import ipaddress
import os
import sys
import threading

import psutil
import pytest
import ray
from ray._private.node import Node
from ray._private.services import ProcessInfo
from ray.exceptions import AuthenticationError

import gric_ray
from gric_ray.engine.cluster import session, start_errors
from tests.engine.test_faults import copy_with_faults
from tests.support import processes
from tests.support.data import ROOT
from tests.support.servers import recording_proxy


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_a_local_run_stays_on_loopback_asks_nobody_and_leaves_home_alone(images, settings, tmp_path):
    home, new = tmp_path / "home", copy_with_faults(images, tmp_path / "new", {3: "gated"})
    home.mkdir()
    (new / "gate.txt").touch()
    command = [sys.executable, ROOT / "jobs/fit_and_score.py", "--id", images / "id", "--score", f"new={new}"]
    command += ["--model", settings.model, "--lexicon", settings.lexicon, "--out", tmp_path / "out"]
    with recording_proxy() as (proxy, requests):
        # None of the tests' own switches: the product must set them itself.
        environment = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith(("RAY_", "AWS_", "HF_", "ORT_")) and "proxy" not in k.lower()
        }
        environment |= {"HOME": str(home), "MPLCONFIGDIR": str(tmp_path), "no_proxy": "127.0.0.1,localhost"}
        with processes.started(command, env=environment | {"http_proxy": proxy, "https_proxy": proxy}) as job:
            processes.wait_until(lambda: list(new.glob("waiting-*")), job)
            sockets = []
            for process in processes.family(job):
                with contextlib.suppress(psutil.NoSuchProcess):
                    sockets += process.net_connections("inet")
            (new / "gate.txt").unlink()
            out, err = job.communicate(timeout=240)
    assert job.returncode == 0, err
    assert sum(socket.status == psutil.CONN_LISTEN for socket in sockets) > 3
    assert [socket for socket in sockets if not all(map(is_loopback, filter(None, (socket.laddr, socket.raddr))))] == []
    assert requests == []
    assert list(home.iterdir()) == []
    assert "Encoding 114 images" in err
    ours = ("Encoding", "Fitting", "Scoring", "Nothing", "  ", *gric_ray.Result(tmp_path / "out").run["notes"])
    assert all(line.startswith(ours) and "On a worker" not in line for line in err.splitlines()), err
    assert "The bottleneck was" in out


def test_one_program_can_start_ray_twice(tmp_path):
    program = (
        "from gric_ray.engine.cluster.session import session\nfor _ in range(2):\n    with session(None): print('up')"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    code, out, err = processes.finished([sys.executable, "-c", program], env=environment | {"HOME": str(tmp_path)})
    assert (code, out) == (0, "up\nup\n"), err


@pytest.mark.parametrize(
    ("failure", "kind", "message"),
    [
        (
            Exception("The current node timed out during startup. This could happen because ..."),
            gric_ray.GricRayError,
            "^Ray timed out while starting.*try again.*logs are in /ray/logs$",
        ),
        (
            RuntimeError("Failed to start GCS. \nLast 2 lines of error files: ..."),
            gric_ray.GricRayError,
            r"^Ray failed to start \(Failed to start GCS\); .*logs are in /ray/logs$",
        ),
        (OSError("AF_UNIX path length cannot exceed 107 bytes"), gric_ray.GricRayError, "RAY_TMPDIR to a shorter"),
        (PermissionError(13, "Permission denied", "/ray/ray"), gric_ray.GricRayError, "denied.*set RAY_TMPDIR"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_a_failed_local_start_is_one_line_and_leaves_no_process(monkeypatch, failure, kind, message):
    with processes.started([sys.executable, "-c", "import time; time.sleep(600)"]) as child:

        def half_start(node):
            info = ProcessInfo(**dict.fromkeys(ProcessInfo._fields) | {"process": child})
            node.all_processes, node._unreaped_processes = {"gcs_server": [info]}, {}
            node.removal_lock, node._logs_dir = threading.Lock(), "/ray/logs"
            raise failure

        monkeypatch.setattr(Node, "__init__", half_start)
        monkeypatch.setattr(ray, "init", lambda *_, **__: Node())
        monkeypatch.setattr(start_errors, "get_default_system_temp_dir", lambda: "/ray")
        with pytest.raises(kind, match=message):
            session.start_local()
        assert child.poll() is not None
    assert Node.__init__ is half_start


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (RuntimeError("Version mismatch: The cluster was started with:\n    Ray: 2.1.0\n"), r"Ray: 2\.1\.0\); install"),
        (AuthenticationError("wrong token"), "authentication failed.*RAY_AUTH_TOKEN"),
        (ConnectionError("Could not find any running Ray instance."), "^no Ray cluster at auto: Could not find"),
        (Exception("GCS is overloaded.\nDetails"), r"^cannot join the Ray cluster at auto \(GCS is overloaded\); "),
    ],
)
def test_a_failure_to_join_a_cluster_is_one_line(monkeypatch, failure, message):
    def init(*_, **__):
        raise failure

    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(gric_ray.GricRayError, match=message) as raised:
        session._connect("auto")
    assert "\n" not in str(raised.value)
