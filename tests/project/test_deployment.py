"""cluster.yaml on a simulated AWS, and the Dockerfile and KubeRay's files as far as they can be checked here."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
import yaml
from packaging.requirements import Requirement
from ray.serve.schema import ServeDeploySchema

from gric_ray.cli.parser import build_parser
from gric_ray.engine.cluster import autoscaling
from gric_ray.serving.options import TOKEN_VARIABLE
from tests.support import processes, rayservice
from tests.support.data import ROOT, SHARED

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CLUSTER = yaml.safe_load((ROOT / "cluster.yaml").read_text())
DOCKERFILE = (ROOT / "Dockerfile").read_text()
ACCOUNT, JOB = yaml.safe_load_all((ROOT / "rayjob.yaml").read_text())
PODS = JOB["spec"]["rayClusterSpec"]
SERVICE_ACCOUNT, SERVICE = yaml.safe_load_all((ROOT / "rayservice.yaml").read_text())
SERVICE_PODS = SERVICE["spec"]["rayClusterConfig"]
HEAD, GPU = (CLUSTER["available_node_types"][name]["node_config"]["InstanceType"] for name in ("head", "gpu"))
TORCHVISION_FOR = {"torch==2.13.0": "torchvision==0.28.0"}  # from the requirements in torchvision's wheel


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    # Ray and the AWS clients may ask cloud metadata addresses. The wrapper leaves no network, and gives a new HOME.
    wrapper = SHARED / "tools/loopback-only"
    if not wrapper.exists():
        pytest.skip("../shared/tools/loopback-only, which keeps Ray's launcher off the network, is absent")
    code, _, err = processes.finished([wrapper, "true"])
    if code:
        pytest.skip(f"this machine cannot give Ray's launcher a network of its own: {err}")
    folder = tmp_path_factory.mktemp("launch")  # to run in, because Ray reads every file of the folder it mounts
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(folder)}
    command = [wrapper, sys.executable, "-m", "tests.support.launch", "report.json"]
    code, out, err = processes.finished(command, cwd=folder, env=environment)
    assert code == 0, out + err
    return json.loads((folder / "report.json").read_text())


def test_only_the_head_runs_until_a_worker_is_asked_for(launch):
    living = [set(launch[moment]) for moment in ("after_up", "grown", "shrunk", "after_down")]
    assert living == [{HEAD}, {HEAD, GPU}, {HEAD}, set()]
    assert {kind["min_workers"] for kind in launch["config"]["available_node_types"].values()} == {0}


def test_the_nodes_get_the_image_of_the_manual_and_one_key_and_group(launch):
    head, worker = launch["grown"][HEAD], launch["grown"][GPU]
    (parameter,) = re.findall(r"--name (/aws/service/\S+)", (ROOT / "docs/deploying.md").read_text())
    assert head["image"] == worker["image"] == f"resolve:ssm:{parameter}"
    assert head["key"] == worker["key"] == "ray-autoscaler_us-east-1"
    assert head["groups"] == worker["groups"]
    assert launch["public_ports"] == [[22, 22]]
    assert {"~/.ray/auth_token", "~/ray_bootstrap_key.pem"} <= launch["file_mounts"].keys()


def test_both_roles_reach_the_bucket_and_only_the_head_adds_workers(launch):
    nodes = [(node["role"].rpartition("/")[2], node["metadata"]) for node in map(launch["grown"].get, (HEAD, GPU))]
    assert nodes == [("gric-ray-head", "enabled"), ("gric-ray-worker", "enabled")]
    data = {"list", "read", "write", "delete"}
    assert set(launch["allowed"]["worker"]) == data
    assert set(launch["allowed"]["head"]) == data | {"see instances", "find image", "pass worker"}


def test_a_job_can_learn_which_nodes_the_cluster_may_add(launch):
    assert "--autoscaling-config=~/ray_bootstrap_config.yaml" in launch["ray_start_commands"][-1]
    assert "~/ray_bootstrap_config.yaml" in launch["file_mounts"]
    assert [(node["GPU"], node["CPU"]) for node in autoscaling.workers_in_config(launch["config"])] == [(4, 48)] * 8


def test_the_cluster_file_is_valid_installs_once_and_keeps_the_dashboard_private():
    from ray.autoscaler._private.util import fillout_defaults, merge_setup_commands, validate_config

    config = merge_setup_commands(fillout_defaults(CLUSTER))
    validate_config(config)
    for kind in ("head", "worker"):
        (install,) = (command for command in config[f"{kind}_setup_commands"] if "pip install" in command)
        assert "boto3" in install.split()
    (start,) = (command for command in config["head_start_ray_commands"] if "ray start" in command)
    assert "--dashboard-host=127.0.0.1" in start.split()


def test_every_file_names_the_same_ray_torch_and_extras():
    (ray,) = (need for need in map(Requirement, PROJECT["dependencies"]) if need.name == "ray")
    (oldest,) = ray.specifier
    assert re.findall(r"^FROM (.*)", DOCKERFILE, re.MULTILINE) == [CLUSTER["docker"]["image"]]
    assert CLUSTER["docker"]["image"].startswith(f"rayproject/ray:{oldest.version}-")
    assert PODS["rayVersion"] == SERVICE_PODS["rayVersion"] == oldest.version

    (torch,) = re.findall(r"torch==[\d.]+", (ROOT / "scripts/with-venv").read_text())
    for text in (DOCKERFILE, CLUSTER["setup_commands"][-1]):
        (extras,) = re.findall(r'\[([\w,-]+)\]"', text)
        assert {torch, TORCHVISION_FOR[torch]} <= set(text.split())
        assert {"aws", "serve"} <= set(extras.split(",")) <= PROJECT["optional-dependencies"].keys()


def test_the_wheel_builds_from_what_the_dockerfile_copies(tmp_path):
    copied = {
        name for names in re.findall(r"^COPY --\S+ (.*) \S+$", DOCKERFILE, re.MULTILINE) for name in names.split()
    }
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    for name in copied:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert "gric_ray/data/vocabulary/data/lexicon.txt" in wheel.namelist()


def test_the_ray_job_asks_for_the_gpus_that_its_autoscaler_can_add():
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "job", "namespace": "default"}, "spec": PODS})
    head, gpu = (config["available_node_types"][name] for name in (config["head_node_type"], "gpu"))
    assert (head["resources"]["CPU"], gpu["min_workers"], PODS["workerGroupSpecs"][0]["replicas"]) == (0, 0, 0)
    assert (PODS["enableInTreeAutoscaling"], PODS["autoscalerOptions"]["version"]) == (True, "v2")

    program, *words = shlex.split(JOB["spec"]["entrypoint"])
    flags = build_parser().parse_args(words)
    assert program in PROJECT["scripts"]
    assert JOB["spec"]["shutdownAfterJobFinishes"]
    assert (flags.gpus_per_actor, flags.actors) == (1, f"1:{gpu['max_workers'] * gpu['resources']['GPU']}")


def test_the_ray_service_asks_for_the_gpus_that_it_can_get_and_gives_every_pod_the_token():
    config, (workers,) = ServeDeploySchema(**rayservice.serve_config()), SERVICE_PODS["workerGroupSpecs"]
    args = config.applications[0].args
    assert (args["gpus_per_actor"], args["replicas"]) == (1, f"{workers['minReplicas']}:{workers['maxReplicas']}")
    flags = [word for name, value in args.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    assert build_parser().parse_args(["serve", *flags[1:]]).detector == args["detector"]
    (head,), (worker,) = (group["template"]["spec"]["containers"] for group in (SERVICE_PODS["headGroupSpec"], workers))
    assert [variable["name"] for variable in head["env"] + worker["env"]] == [TOKEN_VARIABLE] * 2
    assert config.http_options.host == "0.0.0.0"
    assert {"name": "serve", "containerPort": config.http_options.port} in head["ports"]


@pytest.mark.parametrize(
    ("account", "pods"), [(ACCOUNT, PODS), (SERVICE_ACCOUNT, SERVICE_PODS)], ids=["job", "service"]
)
def test_every_pod_has_the_account_and_room_for_the_object_store(account, pods):
    assert pods["authOptions"]["mode"] == "token"
    for group in (pods["headGroupSpec"], *pods["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        (container,), (volume,) = pod["containers"], pod["volumes"]
        assert (pod["serviceAccountName"], pod["restartPolicy"]) == (account["metadata"]["name"], "Never")
        assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": "/dev/shm"}]
        shared, memory = volume["emptyDir"]["sizeLimit"], container["resources"]["limits"]["memory"]
        assert int(shared.removesuffix("Gi")) > 0.3 * int(memory.removesuffix("Gi"))
