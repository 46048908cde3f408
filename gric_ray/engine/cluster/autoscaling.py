"""Finds out which nodes an autoscaling cluster can add, and requests them."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil
import ray
import yaml

_HEAD_RESOURCE = "node:__internal_head__"
_REQUEST_INTERVAL_SECONDS = 1
_MAX_NODES = 1024

Resources = Mapping[str, float]


def possible_workers() -> tuple[Resources, ...]:
    """Return the resources of each worker node that the cluster has at its largest.

    The result is empty where that cannot be known, as under KubeRay.
    """
    return _possible_workers(ray.get_runtime_context().gcs_address, ray.get_runtime_context().get_session_name())


@functools.cache
def _possible_workers(gcs_address: str, _session: str) -> tuple[Resources, ...]:
    here = ray.get_runtime_context().get_node_id()
    if any(node["NodeID"] == here and _HEAD_RESOURCE in node["Resources"] for node in ray.nodes()):
        return _read_autoscaler_config(gcs_address)
    return ray.get(
        ray.remote(num_cpus=0, resources={_HEAD_RESOURCE: 0.001})(_read_autoscaler_config).remote(gcs_address)
    )


def _read_autoscaler_config(gcs_address: str) -> tuple[Resources, ...]:
    """Read the node types from the config file of the autoscaler's process. This must run on the head node.

    Ray has an API for the node types, but nothing in Ray fills it in.
    """
    for process in psutil.process_iter(["cmdline"]):
        options = dict(word.split("=", 1) for word in process.info["cmdline"] or () if "=" in word)
        is_ours = options.get("--gcs-address", "").rpartition(":")[2] == gcs_address.rpartition(":")[2]
        if is_ours and (path := options.get("--autoscaling-config")):
            with contextlib.suppress(OSError, psutil.Error):
                return workers_in_config(yaml.safe_load(Path(process.cwd(), Path(path).expanduser()).read_bytes()))
    return ()


def workers_in_config(config: Mapping) -> tuple[Resources, ...]:
    """List the resources of each worker that a cluster config, as `ray up` completes it, allows.

    If `max_workers` does not let them all run at once, those with GPUs are preferred.
    """
    max_workers = min(config.get("max_workers", _MAX_NODES), _MAX_NODES)
    kinds = [kind for name, kind in config["available_node_types"].items() if name != config["head_node_type"]]
    nodes = [
        kind.get("resources", {})
        for kind in kinds
        for _ in range(min(kind.get("max_workers", max_workers), max_workers))
    ]
    return tuple(sorted(nodes, key=lambda node: -node.get("GPU", 0))[:max_workers])


def _has_room(count: int, each: Resources) -> bool:
    total = ray.cluster_resources()
    return all(total.get(kind, 0) >= count * amount for kind, amount in each.items())


@contextlib.contextmanager
def requesting_resources(count: int, each: Resources) -> Iterator[None]:
    """Ask the autoscaler for `count` bundles of `each` while the block runs.

    Ray Data by itself would scale up only a little at a time.
    """
    ended = threading.Event()
    if _has_room(count, each):
        yield
        return
    from ray.autoscaler.sdk import request_resources

    if workers := possible_workers():  # the autoscaler ignores a request that it cannot meet in full
        count = min(count, sum(min(int(node.get(kind, 0) / n) for kind, n in each.items()) for node in workers))

    def keep_requesting() -> None:
        with contextlib.suppress(Exception):  # Ray went down, and the job itself reports that
            # Repeated, because a cluster keeps only one such request and Ray Data overwrites it with its own.
            while not _has_room(count, each):
                request_resources(bundles=[dict(each)] * count)
                if ended.wait(_REQUEST_INTERVAL_SECONDS):
                    break
            request_resources()

    requester = threading.Thread(target=keep_requesting, daemon=True)
    requester.start()
    try:
        yield
    finally:
        ended.set()
        requester.join(5)
