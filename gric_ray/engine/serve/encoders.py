"""The ingress's side of the encoder replicas: sends them images, and tries again if one of them dies."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from gric_ray.detection.detector import Detector
from gric_ray.engine.serve.messages import Answer, Prepared, SharedDetector
from gric_ray.errors import BadImageError, GricRayError, first_line

T = TypeVar("T")

_PAUSE_SECONDS = 1  # for the router to learn of a replica's death


class Encoders:
    """The pool of encoder replicas. Whatever goes wrong there is raised as a `GricRayError`."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self._prepare, self._score = (handle.options(method_name=name) for name in ("prepare", "score"))
        self._one_suspect_at_a_time = asyncio.Lock()

    async def prepare(self, detector: Detector) -> tuple[SharedDetector, Prepared]:
        """Share a detector with the replicas, and have one of them show that it can score with it."""
        shared = SharedDetector(await asyncio.to_thread(ray.put, detector))
        return shared, await _translated(self._with_second_try(self._prepare, shared))

    async def score(self, detector: SharedDetector, data: bytes) -> Answer:
        """Score one image file. Raises BadImageError if it seems to kill the replicas."""
        answer: Answer = await _translated(self._with_second_try(self._score, detector, data))
        return answer

    async def _with_second_try(self, method: DeploymentHandle, *arguments: object) -> Any:
        """Call a replica, and another if it dies. Second tries take turns, so that the image to blame fails alone."""
        try:
            return await method.remote(*arguments)
        except RayActorError:
            await asyncio.sleep(_PAUSE_SECONDS)
        async with self._one_suspect_at_a_time:
            try:
                return await method.remote(*arguments)
            except RayActorError as error:
                await asyncio.sleep(_PAUSE_SECONDS)
                raise BadImageError("crashed its encoder: two replicas died while they had it") from error


async def run_aside(action: Callable[[], object]) -> None:
    """Run `action` in a process of its own, which reserves no CPU and takes its memory with it when it ends."""
    await _translated(ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_call).remote(action))


def _call(action: Callable[[], object]) -> None:
    action()


async def _translated(call: Awaitable[T]) -> T:
    try:
        return await call
    except (RayError, RayServeException) as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        raise GricRayError(first_line(cause)) from error
