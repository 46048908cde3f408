"""Monitors an encoding pass from the driver: shows progress and warnings, requests nodes, and explains stalls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.data.exceptions import ExecutionTimeoutError

from gric_ray.engine.cluster import worker_warnings
from gric_ray.engine.cluster.autoscaling import requesting_resources
from gric_ray.engine.cluster.faults import translating_ray_errors
from gric_ray.engine.cluster.progress import progress
from gric_ray.engine.cluster.resources import Pool
from gric_ray.engine.cluster.stalls import Stall, describe_resource_wait
from gric_ray.engine.encode.attempts import Totals


@contextmanager
def monitored(tracker: Any, pool: Pool, listed_images: int, unlisted: int) -> Iterator[None]:
    """Monitor the pass that runs in the block, which has `listed_images` and `unlisted` tars to encode."""
    reported = set[str]()

    def count() -> int:
        totals: Totals = ray.get(tracker.totals.remote())
        worker_warnings.report(*(message for message in totals.warnings if message not in reported))
        reported.update(totals.warnings)
        return totals.images

    def waits_for() -> str:
        return _stall_reason(ray.get(tracker.running_steps.remote()), ray.get(tracker.totals.remote()), pool)

    try:
        with (
            requesting_resources(pool.requested_actors, pool.needs),
            progress("Encoding", listed_images, count, unlisted=unlisted, waits_for=waits_for),
            translating_ray_errors(),
        ):
            yield
    except ExecutionTimeoutError:
        raise Stall().error(waits_for()) from None
    if count() and (used := ray.get(tracker.totals.remote()).encoders) < pool.requested_actors:
        worker_warnings.report(
            f"Only {used} of the {pool.requested_actors} encoders of --actors started before the work ran out."
        )


def _stall_reason(running_steps: set[str], totals: Totals, pool: Pool) -> str:
    """Describe what a stalled pass is waiting for, from the steps that have running tasks."""
    if "encode" in running_steps:
        return "the encoders to finish their images" if totals.encoders else "the model to be fetched and loaded"
    if "decode" in running_steps:
        return "images to be read and decoded"
    if "read" in running_steps and all(map(ray.cluster_resources().get, pool.needs)):
        return "the sources to be read" if totals.encoders else "the sources to be read, or an encoder to start"
    return (
        f"the output to be written, or {describe_resource_wait(pool.needs)}"
        if totals.encoders
        else describe_resource_wait(pool.needs)
    )
