"""Which nodes an autoscaling cluster can add, and asking it for them."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil
import ray
import yaml

_HEAD = "node:__internal_head__"
_ASK_EVERY_SECONDS = 1
_MOST_NODES = 1024

Resources = Mapping[str, float]


def possible_workers() -> tuple[Resources, ...]:
    """Every worker node of the cluster at its largest. Empty where that cannot be known, as under KubeRay."""
    return _possible_workers(ray.get_runtime_context().gcs_address, ray.get_runtime_context().get_session_name())


@functools.cache
def _possible_workers(gcs_address: str, _session: str) -> tuple[Resources, ...]:
    here = ray.get_runtime_context().get_node_id()
    if any(node["NodeID"] == here and _HEAD in node["Resources"] for node in ray.nodes()):
        return _from_the_autoscaler(gcs_address)
    return ray.get(ray.remote(num_cpus=0, resources={_HEAD: 0.001})(_from_the_autoscaler).remote(gcs_address))


def _from_the_autoscaler(gcs_address: str) -> tuple[Resources, ...]:
    """On the head. Ray has a call for the node types, but nothing in Ray fills it in; its autoscaler has their file."""
    for process in psutil.process_iter(["cmdline"]):
        options = dict(word.split("=", 1) for word in process.info["cmdline"] or () if "=" in word)
        is_ours = options.get("--gcs-address", "").rpartition(":")[2] == gcs_address.rpartition(":")[2]
        if is_ours and (path := options.get("--autoscaling-config")):
            with contextlib.suppress(OSError, psutil.Error):
                return workers_in(yaml.safe_load(Path(process.cwd(), Path(path).expanduser()).read_bytes()))
    return ()


def workers_in(config: Mapping) -> tuple[Resources, ...]:
    """Of a cluster file, as `ray up` completes it. Where not all may run at once, those with GPUs count."""
    most = min(config.get("max_workers", _MOST_NODES), _MOST_NODES)
    kinds = [kind for name, kind in config["available_node_types"].items() if name != config["head_node_type"]]
    nodes = [kind.get("resources", {}) for kind in kinds for _ in range(min(kind.get("max_workers", most), most))]
    return tuple(sorted(nodes, key=lambda node: -node.get("GPU", 0))[:most])


def _has_room(count: int, each: Resources) -> bool:
    total = ray.cluster_resources()
    return all(total.get(kind, 0) >= count * amount for kind, amount in each.items())


@contextlib.contextmanager
def asking_for(count: int, each: Resources) -> Iterator[None]:
    """Has the autoscaler make room for all at once. By itself, Ray Data would ask for a little at a time."""
    ended = threading.Event()
    if _has_room(count, each):
        yield
        return
    from ray.autoscaler.sdk import request_resources

    if workers := possible_workers():  # the autoscaler grants nothing of a request that it cannot grant whole
        count = min(count, sum(min(int(node.get(kind, 0) / n) for kind, n in each.items()) for node in workers))

    def ask() -> None:
        with contextlib.suppress(Exception):  # Ray went down, and the job itself reports that
            # Again and again: a cluster has one such request, and Ray Data puts its own in that place.
            while not _has_room(count, each):
                request_resources(bundles=[dict(each)] * count)
                if ended.wait(_ASK_EVERY_SECONDS):
                    break
            request_resources()

    asker = threading.Thread(target=ask, daemon=True)
    asker.start()
    try:
        yield
    finally:
        ended.set()
        asker.join(5)
