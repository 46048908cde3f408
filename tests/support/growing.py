"""An autoscaling cluster on this machine that starts with no workers. Run it where there is only loopback.

It is the cluster of Ray's `AutoscalingCluster`, started by hand: that class ends every Ray on the machine, and needs a
file that Ray's wheel lacks. The arguments are a worker's resources as JSON, the most workers, and a command to run.
"""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

from tests.support import processes

PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"


def config(worker, most):
    kinds = {"ray.head.default": ({"CPU": 0}, 0), "worker": (worker | {"object_store_memory": 300_000_000}, most)}
    commands = "initialization setup head_setup worker_setup head_start_ray worker_start_ray".split()
    switches = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple")
    return {
        "cluster_name": "growing",
        "max_workers": most,
        "provider": {"type": "external", "module": PROVIDER, "head_node_id": FAKE_HEAD_NODE_ID}
        | dict.fromkeys(switches, True),
        "available_node_types": {
            name: {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": count}
            for name, (resources, count) in kinds.items()
        },
        "head_node_type": "ray.head.default",
        "auth": {},
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": 5,
        "file_mounts": {},
        "cluster_synced_files": [],
        "file_mounts_sync_continuously": False,
        "rsync_exclude": [],
        "rsync_filter": [],
    } | {f"{name}_commands": [] for name in commands}


def main(worker, most, *command):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        file, log = Path(folder, "cluster.json"), Path(folder, "log")
        file.write_text(json.dumps(config(json.loads(worker), int(most))))
        os.environ |= {"RAY_TMPDIR": folder, "RAY_enable_autoscaler_v2": "1", "RAY_AUTH_TOKEN": uuid.uuid4().hex}
        fake = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        fake |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
        head = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", f"--autoscaling-config={file}"]
        head += ["--num-cpus=0", "--num-gpus=0", "--include-dashboard=false", "--object-store-memory=300000000"]
        with log.open("w") as out, processes.started(head, env=os.environ | fake, stdout=out, stderr=out) as node:
            processes.wait_until(lambda: "Ray runtime started" in log.read_text(), node)
            return subprocess.run(command, env=os.environ | {"RAY_ADDRESS": "auto"}, timeout=240).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
