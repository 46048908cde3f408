"""Turns a failure to start or join Ray into a one-line error, and ends the processes of a half-started Ray."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray._common.utils import get_default_system_temp_dir
from ray.exceptions import AuthenticationError

from gric_ray.engine.cluster.fast_start import replaced
from gric_ray.engine.cluster.faults import require_ray_disk_space
from gric_ray.errors import GricRayError, InputError, first_line


@contextmanager
def guarded_local_start() -> Iterator[None]:
    """Wrap a local `ray.init`: if it fails or is interrupted, end the processes that it has started.

    `ray.shutdown` cannot do that, because Ray keeps no reference to a node whose constructor raised. Every exception
    is translated, since Ray reports a timeout as a bare `Exception`.
    """
    from ray._private.node import Node

    nodes: list[Any] = []
    construct = Node.__init__

    def record_and_construct(node: Any, *args: Any, **kwargs: Any) -> None:
        nodes.append(node)
        construct(node, *args, **kwargs)

    try:
        with replaced(Node, "__init__", record_and_construct):
            yield
    except BaseException as error:
        for node in nodes:
            if getattr(node, "all_processes", None):
                node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
        if not isinstance(error, Exception):
            raise
        require_ray_disk_space()
        raise GricRayError(_local_message(error, getattr(nodes[0], "_logs_dir", None) if nodes else None)) from error


def _local_message(error: Exception, logs: str | None) -> str:
    folder, see_logs = get_default_system_temp_dir(), f"; its logs are in {logs}" if logs else ""
    if "AF_UNIX path length" in str(error):
        return f"Ray cannot start, because {folder} is too long a path for its sockets; set RAY_TMPDIR to a shorter one"
    if isinstance(error, TimeoutError) or "timed out" in str(error).lower():
        return f"Ray timed out while starting, as it does on an overloaded machine; try again under less load{see_logs}"
    if isinstance(error, OSError) and error.filename and str(error.filename).startswith(folder):
        return f"Ray cannot start ({first_line(error)}); set RAY_TMPDIR to a folder that you can write to"
    return f"Ray failed to start ({first_line(error).rstrip('. ')}); check the free memory and try again{see_logs}"


def join_error(address: str, error: Exception) -> GricRayError:
    """Explain why `ray.init` could not join the cluster at `address`."""
    joining = f"cannot join the Ray cluster at {address}"
    if str(error).startswith("Version mismatch"):  # the versions are on the lines after the first
        versions = " ".join(str(error).split())
        return InputError(f"{joining} ({versions}); install the cluster's versions of Ray and Python here")
    if isinstance(error, AuthenticationError):
        return InputError(f"{joining}: authentication failed; set RAY_AUTH_MODE=token and its token in RAY_AUTH_TOKEN")
    if isinstance(error, OSError | ValueError):
        return InputError(f"no Ray cluster at {address}: {first_line(error)}")
    return GricRayError(f"{joining} ({first_line(error).rstrip('. ')}); check it with `ray status`, and try again")
