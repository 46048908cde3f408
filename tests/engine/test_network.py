import contextlib
import ipaddress
import os
import sys

import psutil

import gric_ray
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
    assert "The limit was" in out


def test_one_program_can_start_ray_twice(tmp_path):
    program = (
        "from gric_ray.engine.cluster.session import session\nfor _ in range(2):\n    with session(None): print('up')"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    code, out, err = processes.finished([sys.executable, "-c", program], env=environment | {"HOME": str(tmp_path)})
    assert (code, out) == (0, "up\nup\n"), err
