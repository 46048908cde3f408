"""Starts or joins Ray. A Ray started here listens only on loopback and makes no network requests."""

import importlib
import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ray

from gric_ray.engine.cluster.fast_start import nothing, quick_start, replaced
from gric_ray.engine.cluster.faults import disk_monitor, require_ray_disk_space, translating_ray_errors
from gric_ray.engine.cluster.resources import is_local
from gric_ray.engine.cluster.start_errors import guarded_local_start, join_error
from gric_ray.errors import InputError

_TOKEN = secrets.token_hex(32)  # one for the process: Ray keeps the first it reads, even across a shutdown
_QUIET_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_BACKEND_LOG_LEVEL": "fatal",  # Ray Data's own actors trip an error line about their arguments
}
_own_sessions: set[str] = set()


def cluster_address(address: str | None) -> str | None:
    """Return the address of the cluster to join, or None for a local Ray. `ray job submit` sets RAY_ADDRESS."""
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


def joins_cluster(address: str | None) -> bool:
    """Tell whether `session` would use a Ray that this process has not started, and whose head may be elsewhere."""
    return not is_local() if ray.is_initialized() else cluster_address(address) is not None


@contextmanager
def environment(address: str | None) -> Iterator[None]:
    """Set the environment variables for the driver and the workers that it starts, unless the user has set them."""
    wanted = dict(_QUIET_VARIABLES)
    if not ray.is_initialized() and cluster_address(address) is None:
        # On a cluster, the instance role behind the metadata address is how workers reach S3.
        wanted["AWS_EC2_METADATA_DISABLED"] = wanted["NO_GCE_CHECK"] = "true"
        # Otherwise Ray writes a token into the home folder.
        wanted["RAY_AUTH_TOKEN"] = _TOKEN
    with with_default_variables(wanted):
        yield


def with_default_variables(values: dict[str, str]) -> AbstractContextManager[None]:
    """Set, within the block, those of these environment variables that the user has not set."""
    return _with_variables({name: value for name, value in values.items() if name not in os.environ})


@contextmanager
def _with_variables(values: dict[str, str]) -> Iterator[None]:
    """Set environment variables within the block. Afterwards, any changes that Ray made are undone too."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def start_local(meanwhile: Callable[[], object] = nothing, **options: Any) -> None:
    """Start Ray on this machine, on loopback and with no request to cloud metadata addresses.

    `meanwhile` runs while the node comes up, and `options` go to `ray.init`.
    """
    from ray._private import node, ray_constants

    require_ray_disk_space()
    with (
        environment("local"),
        _with_variables({ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard off, Ray starts its process for usage statistics, and that process asks the
        # metadata addresses of three clouds. Ray has no setting for it. If Ray renames the method, this raises.
        replaced(node.Node, "start_api_server", nothing),
        quick_start(meanwhile),
    ):
        # Nothing reads the metrics or task events of this Ray, and keeping them takes CPU from the model.
        idle = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}
        # Ray ends a spare worker after a second, and the next one takes two to import its libraries again.
        idle["idle_worker_killing_time_threshold_ms"] = 120_000
        with guarded_local_start():
            ray.init("local", include_dashboard=False, _system_config=idle, **options)
    _own_sessions.add(ray.get_runtime_context().get_session_name())


def is_own_session() -> bool:
    """Tell whether `start_local` started this Ray, in which case no pipeline of the user's shares it."""
    return ray.get_runtime_context().get_session_name() in _own_sessions


@contextmanager
def session(address: str | None, *, encodes: bool = False) -> Iterator[None]:
    """Start or join Ray for the block. If the caller already has a Ray session, use it and leave it running."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            with _no_stderr():
                _connect(cluster_address(address), partial(importlib.import_module, "ray.data") if encodes else nothing)
            if cluster_address(address) is None:
                stack.enter_context(disk_monitor())
        stack.enter_context(translating_ray_errors())
        yield


@contextmanager
def _no_stderr() -> Iterator[None]:
    """Silence stderr's file descriptor, where Ray's C++ code logs past Python's logging. A failure still raises."""
    with open(os.dup(2), "wb") as original, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


def _connect(address: str | None, meanwhile: Callable[[], object] = nothing) -> None:
    """Start a local Ray, or join the cluster at `address` and ship this package to its workers."""
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address is None:
        start_local(meanwhile, **quiet)
        return
    if "://" in address:
        raise InputError(f"give --address as HOST:PORT or auto, or use `ray job submit --address {address}`")
    # A submitted job may bring modules of its own, and Ray refuses to merge two such lists.
    has_modules = '"py_modules"' in os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "")
    try:
        if address != "auto":  # Ray would keep trying a dead address for many minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=20).close()
        ray.init(address, runtime_env={} if has_modules else {"py_modules": [str(Path(__file__).parents[2])]}, **quiet)
    except Exception as error:  # Ray raises many types here, including bare Exception
        raise join_error(address, error) from error
