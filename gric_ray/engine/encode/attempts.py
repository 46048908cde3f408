"""Tracks task attempts across worker crashes, to isolate images that cause them, and adds up a pass's progress.

Ray retries a crashed task for ever. On a retry, a task reports each image to the tracker before decoding it. An image
that was being processed at two crashes is given up; a single crash may just be a lost node.
"""

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import ray

from gric_ray.data.decoding.levels import NoWindowError
from gric_ray.engine.cluster import resources, worker_warnings
from gric_ray.errors import GricRayError

_CRASHES_TO_SKIP_IMAGE = 2
_MAX_UNEXPLAINED_CRASHES = 8
_MAX_RESTARTS = 2
CRASH = "the image crashes the process that handles it"


@dataclass
class Totals:
    """The progress, timings and warnings of an encoding pass, or of some of its chunks."""

    images: int = 0
    started: float = math.inf
    finished: float = 0.0
    seconds: Counter[str] = field(default_factory=Counter)
    is_stopped: bool = False
    no_window: tuple[Any, ...] | None = None  # the arguments of the error that stopped the pass
    encoders: int = 0  # how many have loaded the model
    warnings: list[str] = field(default_factory=list)


@dataclass
class _TaskHistory:
    """The crash history of one unfinished task. Images are identified by their fingerprints."""

    unexplained_crashes: int = -1  # the first `begin` makes it 0
    restarts: int = 0
    current_image: int | None = None
    crashes: Counter[int] = field(default_factory=Counter)
    given_up: dict[int, str] = field(default_factory=dict)
    is_stopped: bool = False


class AttemptTracker:
    """The actor, on the driver's node, that tasks report to. If it is lost, no results are."""

    def __init__(self) -> None:
        self._tasks: dict[str, _TaskHistory] = {}
        self._totals, self._failed = Totals(), Counter[str]()
        self._encoders: set[str] = set()

    def begin(self, name: str) -> _TaskHistory:
        """Register an attempt at a task. If an earlier attempt never ended, that counts as a crash."""
        task = self._tasks.setdefault(name, _TaskHistory())
        if task.current_image is None:
            task.unexplained_crashes += 1
        else:
            task.crashes[task.current_image] += 1
            if task.crashes[task.current_image] >= _CRASHES_TO_SKIP_IMAGE:
                task.given_up.setdefault(task.current_image, CRASH)
            task.unexplained_crashes, task.current_image = 1, None
        task.is_stopped = self._totals.is_stopped
        return task

    def set_current_image(self, name: str, fingerprint: int | None) -> None:
        """Record the image that a task is working on, or None between images."""
        self._tasks.setdefault(name, _TaskHistory()).current_image = fingerprint

    def give_up(self, name: str, fingerprint: int, reason: str) -> None:
        """Mark an image as failed, so that the task's next attempt skips it."""
        task = self._tasks.setdefault(name, _TaskHistory())
        task.given_up[fingerprint], task.current_image = reason, fingerprint

    def restarting(self, name: str) -> None:
        """Record that a worker is about to exit on purpose, so that no image is blamed."""
        task = self._tasks.setdefault(name, _TaskHistory())
        task.restarts, task.current_image = task.restarts + 1, None

    def end(self, name: str, warnings: list[str]) -> None:
        self._tasks.pop(name, None)
        self.note(warnings)

    def note(self, warnings: list[str]) -> None:
        """Keep workers' warnings for the driver to report."""
        self._totals.warnings = list(dict.fromkeys([*self._totals.warnings, *warnings]))[: worker_warnings.MAX_WARNINGS]

    def ready(self, encoder: str) -> None:
        """Record that an encoder has loaded the model."""
        self._encoders.add(encoder)
        self._totals.encoders = len(self._encoders)

    def running_steps(self) -> set[str]:
        """Return the steps that have a running task: "read", "decode" or "encode"."""
        return {name.partition(" ")[0] for name in self._tasks}

    def stop(self, no_window: tuple[Any, ...] | None = None) -> None:
        """End the pass early, by making the remaining tasks skip their work.

        Raising an exception instead could leave Ray Data's actors holding every CPU.
        """
        self._totals.is_stopped, self._totals.no_window = True, self._totals.no_window or no_window

    def written(self, set_name: str, chunk: Totals, failed: int) -> int:
        """Add stored chunks to the totals. Returns how many images of the set have failed in this pass."""
        totals = self._totals
        totals.images += chunk.images
        totals.started, totals.finished = min(totals.started, chunk.started), max(totals.finished, chunk.finished)
        totals.seconds.update(chunk.seconds)
        self._failed[set_name] += failed
        return self._failed[set_name]

    def totals(self) -> Totals:
        return self._totals


@contextmanager
def running_tracker() -> Iterator[Any]:
    """Run an `AttemptTracker` actor for the duration of the block."""
    options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1}
    tracker: Any = ray.remote(AttemptTracker).options(scheduling_strategy=resources.on_this_node(), **options).remote()
    try:
        yield tracker
    finally:
        ray.kill(tracker)


class Attempt:
    """A worker's handle on the tracker, for one attempt at one task."""

    def __init__(self, tracker: Any, name: str) -> None:
        self._tracker, self._name = tracker, name
        worker_warnings.start_capture()
        task: _TaskHistory = ray.get(tracker.begin.remote(name))
        if task.unexplained_crashes >= _MAX_UNEXPLAINED_CRASHES:
            raise GricRayError(
                "workers keep crashing and no image is the cause; memory may be short, so lower --actors"
            )
        self.is_retry, self.given_up, self._restarts = task.unexplained_crashes > 0, task.given_up, task.restarts
        self.is_stopped = task.is_stopped

    def set_current_image(self, fingerprint: int | None) -> None:
        """Report the image that is about to be processed. Only a retry pays for this round trip."""
        if self.is_retry:
            ray.get(self._tracker.set_current_image.remote(self._name, fingerprint))

    def abandon(self, fingerprint: int, reason: str) -> None:
        """Give up on an image and end this process, which is the only way out of a codec that hangs."""
        ray.get(self._tracker.give_up.remote(self._name, fingerprint, reason))
        os._exit(1)

    def restart(self, fault: GricRayError) -> NoReturn:
        """End this process so that Ray starts a new one, since a failed device stays unusable within it.

        If `_MAX_RESTARTS` restarts have not helped, the job fails instead.
        """
        if self._restarts >= _MAX_RESTARTS:
            raise GricRayError(f"{fault}; the same command goes on from here") from fault
        self._tracker.note.remote([*worker_warnings.collect(), f"A worker was restarted because {fault}."])
        ray.get(self._tracker.restarting.remote(self._name))
        os._exit(1)

    def stop(self, error: NoWindowError) -> None:
        """Stop the pass, so that the driver can measure the missing intensity window."""
        ray.get(self._tracker.stop.remote(error.args))

    def end(self) -> None:
        self._tracker.end.remote(self._name, worker_warnings.collect())
