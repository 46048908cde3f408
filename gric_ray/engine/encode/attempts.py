"""Remembers attempts across the death of a worker, and adds up the progress of one pass.

Ray retries a dead task for ever. On a retry, a task tells the ledger about each image before it decodes
it. An image that was in hand at two deaths is given up; one death alone may be a lost node.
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

DEATHS_TO_BLAME = 2
MOST_BLAMELESS_DEATHS = 8
MOST_RESTARTS = 2
CRASH = "the image crashes the process that handles it"


@dataclass
class Totals:
    images: int = 0
    started: float = math.inf
    finished: float = 0.0
    seconds: Counter[str] = field(default_factory=Counter)
    is_stopped: bool = False
    no_window: tuple[Any, ...] | None = None  # the arguments of the error that stopped the pass
    encoders: int = 0  # that have loaded the model
    notices: list[str] = field(default_factory=list)


@dataclass
class _Task:
    blameless_deaths: int = -1
    restarts: int = 0
    in_hand: int | None = None
    deaths: Counter[int] = field(default_factory=Counter)
    given_up: dict[int, str] = field(default_factory=dict)
    is_stopped: bool = False


class AttemptTracker:
    """Runs as an actor beside the driver. Images are known by their stamps. Losing it loses no result."""

    def __init__(self) -> None:
        self._tasks: dict[str, _Task] = {}
        self._totals, self._failed = Totals(), Counter[str]()
        self._encoders: set[str] = set()

    def begin(self, name: str) -> _Task:
        task = self._tasks.setdefault(name, _Task())
        if task.in_hand is None:
            task.blameless_deaths += 1
        else:
            task.deaths[task.in_hand] += 1
            if task.deaths[task.in_hand] >= DEATHS_TO_BLAME:
                task.given_up.setdefault(task.in_hand, CRASH)
            task.blameless_deaths, task.in_hand = 1, None
        task.is_stopped = self._totals.is_stopped
        return task

    def hold(self, name: str, fingerprint: int | None) -> None:
        self._tasks.setdefault(name, _Task()).in_hand = fingerprint

    def give_up(self, name: str, fingerprint: int, reason: str) -> None:
        task = self._tasks.setdefault(name, _Task())
        task.given_up[fingerprint], task.in_hand = reason, fingerprint

    def restarting(self, name: str) -> None:
        task = self._tasks.setdefault(name, _Task())
        task.restarts, task.in_hand = task.restarts + 1, None

    def end(self, name: str, heard: list[str]) -> None:
        self._tasks.pop(name, None)
        self.note(heard)

    def note(self, heard: list[str]) -> None:
        self._totals.notices = list(dict.fromkeys([*self._totals.notices, *heard]))[: worker_warnings.MOST]

    def ready(self, encoder: str) -> None:
        self._encoders.add(encoder)
        self._totals.encoders = len(self._encoders)

    def under_way(self) -> set[str]:
        """The stages that have a task running: read, decode, encode."""
        return {name.partition(" ")[0] for name in self._tasks}

    def stop(self, no_window: tuple[Any, ...] | None = None) -> None:
        """The rest of the pass runs dry. After an exception, Ray Data may leave its actors holding every CPU."""
        self._totals.is_stopped, self._totals.no_window = True, self._totals.no_window or no_window

    def written(self, set_name: str, chunk: Totals, failed: int) -> int:
        """Returns how many images of the set have failed in this pass."""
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
    options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1}
    tracker: Any = ray.remote(AttemptTracker).options(scheduling_strategy=resources.on_this_node(), **options).remote()
    try:
        yield tracker
    finally:
        ray.kill(tracker)


class Attempt:
    """One try at one task, on a worker."""

    def __init__(self, tracker: Any, name: str) -> None:
        self._tracker, self._name = tracker, name
        worker_warnings.listen()
        task: _Task = ray.get(tracker.begin.remote(name))
        if task.blameless_deaths >= MOST_BLAMELESS_DEATHS:
            raise GricRayError("workers keep dying with no image to blame, as when memory is short; lower --actors")
        self.is_retry, self.given_up, self._restarts = task.blameless_deaths > 0, task.given_up, task.restarts
        self.is_stopped = task.is_stopped

    def hold(self, fingerprint: int | None) -> None:
        if self.is_retry:
            ray.get(self._tracker.hold.remote(self._name, fingerprint))

    def abandon(self, fingerprint: int, reason: str) -> None:
        """Ends the process, which is the only way out of a codec that hangs."""
        ray.get(self._tracker.give_up.remote(self._name, fingerprint, reason))
        os._exit(1)

    def restart(self, fault: GricRayError) -> NoReturn:
        """Ends the process, since a failed device stays unusable within it; or, when that did not help, the job."""
        if self._restarts >= MOST_RESTARTS:
            raise GricRayError(f"{fault}; the same command goes on from here") from fault
        self._tracker.note.remote([*worker_warnings.collect(), f"A worker was started again, since {fault}."])
        ray.get(self._tracker.restarting.remote(self._name))
        os._exit(1)

    def stop(self, met: NoWindowError) -> None:
        ray.get(self._tracker.stop.remote(met.args))

    def end(self) -> None:
        self._tracker.end.remote(self._name, worker_warnings.collect())
