"""Shortens a job by cutting Ray's waits, and on one machine the parts that only a cluster needs.

Ray has no settings for these, so its private names are patched. If it renames one, `replaced` raises.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

import ray

_POLLS, _POLL_SECONDS = 200, 0.02
_SCHEDULER_ROUND_SECONDS = 0.025


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Patch an attribute within the block."""
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def nothing(*_: object, **__: object) -> None:
    return None


@contextmanager
def quick_start(meanwhile: Callable[[], object]) -> Iterator[None]:
    """Speed up a `ray.init` inside the block. `meanwhile` runs while the node comes up, where Ray would sleep."""
    from ray._private import node, services, utils

    def get_node(address: str, node_id: str, original: Callable[..., Any] = services.get_node) -> Any:
        meanwhile()
        store = ray._raylet.GcsClient(address)  # type: ignore[attr-defined]
        for _ in range(_POLLS):
            if store.get_all_node_info():
                break
            time.sleep(_POLL_SECONDS)
        return original(address, node_id)

    with (
        replaced(services, "get_node", get_node),
        replaced(utils, "get_dashboard_dependency_error", ImportError),  # as in a minimal install of Ray
        replaced(node.Node, "start_log_monitor", nothing),
        replaced(node.Node, "start_monitor", nothing),  # the autoscaler
    ):
        yield


@contextmanager
def without_data_services() -> Iterator[None]:
    """Run Ray Data without its statistics and autoscaling actors. Use it only in a Ray that this job started."""
    from ray.data._internal.execution import streaming_executor
    from ray.data._internal.stats import _StatsManager

    total = ray.data.ExecutionResources.from_resource_dict(ray.cluster_resources())
    fixed = SimpleNamespace(
        try_trigger_scaling=nothing, on_executor_shutdown=nothing, get_total_resources=lambda: total
    )
    with (
        replaced(streaming_executor, "create_cluster_autoscaler", lambda *_, **__: fixed),
        replaced(_StatsManager, "gen_dataset_id_from_stats_actor", lambda: uuid4().hex),
        replaced(_StatsManager, "register_dataset_to_stats_actor", nothing),
        replaced(_StatsManager, "update_execution_metrics", nothing),
    ):
        yield


@contextmanager
def quick_scheduling() -> Iterator[None]:
    """Shorten the rounds of Ray Data's scheduler within the block, at the cost of some of the driver's CPU.

    A round lasts 0.1 s, and a task keeps its place until the round after the one in which it ends. A reader, decoder or
    writer would therefore run at most five tasks a second, however short they are, which starves a GPU.
    """
    from ray.data._internal.execution import streaming_executor_state

    with replaced(streaming_executor_state, "WAIT_FOR_TASK_COMPLETION_TIMEOUT_S", _SCHEDULER_ROUND_SECONDS):
        yield
