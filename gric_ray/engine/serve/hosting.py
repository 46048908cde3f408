"""Starts Ray Serve, deploys the application on it, and takes it down again."""

import contextlib
import io
import logging
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import ray
from ray import serve
from ray._private import services
from ray.exceptions import RayActorError, RayError
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.constants import SERVE_LOGGER_NAME
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from gric_ray.engine.cluster.fast_start import replaced
from gric_ray.engine.cluster.session import with_default_variables
from gric_ray.engine.serve.application import LOGGING, STOP_SECONDS, Application
from gric_ray.engine.serve.listener import Address
from gric_ray.errors import GricRayError, InputError, first_line

log = logging.getLogger(__name__)

_NAME = "gric-ray"
_POLL_SECONDS, _QUIET_SECONDS = 0.1, 60
_NOTES_TIMEOUT_SECONDS, _LATE_MESSAGE_SECONDS = 2, 0.5

# Ray Serve's defaults suit blocking handlers and large clusters. Here they only take CPU time from the model.
_LEAN_VARIABLES = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
}


class Deployed:
    """The running application, as the process that deployed it sees it."""

    def __init__(self, ingress: DeploymentHandle) -> None:
        self._ingress: Any = ingress

    def take_notes(self) -> list[str]:
        """Return what the service has to tell its operator since the last call. Nothing, while the ingress restarts."""
        with contextlib.suppress(RayError, GricRayError):
            return list(self._call("take_notes", _NOTES_TIMEOUT_SECONDS))
        return []

    def drain(self) -> None:
        """Have the ingress refuse new images, answer those that it has, and finish its log."""
        self._call("close", STOP_SECONDS)

    def _call(self, method: str, timeout: float) -> Any:
        if not ray.is_initialized():
            raise GricRayError("Ray was shut down before the service, so its last answers may not be in the log")
        response = self._ingress.options(method_name=method).remote()
        try:
            return response.result(timeout_s=timeout)
        except (TimeoutError, RayActorError, RayServeException) as error:
            response.cancel()
            raise GricRayError("the service does not respond, so its last answers may not be in the log") from error


def with_lean_serve() -> contextlib.AbstractContextManager[None]:
    """Have Ray Serve use less CPU time on a Ray that starts within the block. The user's own variables win."""
    return with_default_variables(_LEAN_VARIABLES)


def in_own_process_groups() -> contextlib.AbstractContextManager[None]:
    """Give a Ray that starts within the block process groups of its own, so that it outlives `kill %1` or `timeout`.

    The service needs it to finish its log. Only on Linux do Ray's processes then still end with this one.
    """
    if sys.platform != "linux":
        return contextlib.nullcontext()
    return replaced(services, "ConsolePopen", partial(services.ConsolePopen, process_group=0))


@contextlib.contextmanager
def deployed(application: Application, proxy: Address | None, timeout: float) -> Iterator[Deployed]:
    """Serve the application within the block, behind a `proxy` at that address if one is given.

    A Ray Serve that was running already is left running.
    """
    with contextlib.ExitStack() as stack:
        serve_log = logging.getLogger(SERVE_LOGGER_NAME)
        stack.callback(serve_log.setLevel, serve_log.level)
        serve_log.setLevel(logging.ERROR)
        if client := _get_global_client(raise_if_no_controller_running=False):
            _join_running_serve(client, proxy)
            stack.callback(_remove, with_serve=False)
        else:
            stack.callback(_remove, with_serve=True)
            _start(proxy)
        target = serve.RunTarget(application, name=_NAME, route_prefix="/" if proxy else None)
        (ingress,) = serve.run_many([target], wait_for_applications_running=False)
        _wait_until_running(timeout)
        yield Deployed(ingress)


def _start(proxy: Address | None) -> None:
    if proxy is None:
        serve.start("Disabled", logging_config=LOGGING)
        return
    host, port = proxy
    try:
        serve.start("HeadOnly", http_options={"host": host, "port": port}, logging_config=LOGGING)
    except (RayError, TimeoutError) as error:
        raise InputError(f"Ray Serve cannot listen on {host}:{port} ({_last_line(error)})") from error


def _remove(*, with_serve: bool) -> None:
    """Remove the application; and `with_serve` Ray Serve too, unless someone has given it other work meanwhile."""
    if not ray.is_initialized():  # any call of Ray Serve would now start a new Ray, with none of our settings
        return
    if not with_serve or serve.status().applications.keys() - {_NAME}:
        serve.delete(_NAME)
        return
    with contextlib.redirect_stdout(io.StringIO()):  # Ray prints the orderly end of Serve's controller as an error
        serve.shutdown()
        time.sleep(_LATE_MESSAGE_SECONDS)


def _join_running_serve(client: ServeControllerClient, proxy: Address | None) -> None:
    """Check a Ray Serve that is running already, and remove an earlier service of ours from it.

    It would ignore the address that was asked for, and could so expose a service that has no token.
    """
    if proxy is None:
        raise InputError("Ray Serve is running in this process's Ray already; close the other service first")
    if ((theirs := client.http_config).host, theirs.port) != proxy:
        raise InputError(
            f"Ray Serve is running on this cluster already, at {theirs.host}:{theirs.port}; give that --host and --port"
        )
    if _NAME in serve.status().applications:
        log.warning("This replaces the gric-ray service that is running on the cluster.")
        serve.delete(_NAME)
    for name, details in client.get_serve_details()["applications"].items():
        if details["route_prefix"] == "/":
            raise InputError(f"the Ray Serve application {name} has the route /, which this service needs")


def _wait_until_running(timeout: float) -> None:
    started = said = time.monotonic()
    while (status := serve.status().applications[_NAME]).status != "RUNNING":
        message = next(filter(None, (one.message for one in status.deployments.values())), status.message)
        if status.status == "DEPLOY_FAILED":
            raise GricRayError(f"the service failed to start: {_last_line(message)}")
        if (now := time.monotonic()) > started + timeout:
            raise GricRayError(f"the service did not start within {timeout:g} s: {first_line(message)}")
        if now > said + _QUIET_SECONDS:
            said = now
            log.info("Waiting for the replicas to start. %s", first_line(message) if message else "")
        time.sleep(_POLL_SECONDS)


def _last_line(error: BaseException | str) -> str:
    """Return the end of a message that holds a traceback, where the cause is."""
    return first_line(str(error).strip().rpartition("\n")[2])
