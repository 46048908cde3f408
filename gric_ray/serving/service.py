"""Starts a service from this process, and stops it cleanly."""

import atexit
import contextlib
import logging
import os
import threading
from importlib.util import find_spec
from typing import Self

from gric_ray.errors import InputError
from gric_ray.io.web import is_loopback, listening_socket
from gric_ray.serving.options import TOKEN_VARIABLE, ServiceOptions
from gric_ray.settings import DEFAULT_MAX_BODY_BYTES, DEFAULT_MAX_QUEUE, DEFAULT_PORT, DEFAULT_UPLOAD_PIXELS, Settings

log = logging.getLogger(__name__)

_NOTES_SECONDS = 1


class Service:
    """A service that runs until it is closed. `url` is its address, as seen from the cluster's head node."""

    def __init__(self, options: ServiceOptions, host: str, port: int) -> None:
        # Only now, since Ray Serve is an extra.
        from gric_ray.engine.cluster import session
        from gric_ray.engine.serve.hosting import deployed, in_own_process_groups, with_lean_serve
        from gric_ray.serving.application import application_for, checked_detector

        address, self._closed = options.settings.address, threading.Event()
        with contextlib.ExitStack() as stack, session.environment(address):
            detector = checked_detector(options)
            if not port or not session.joins_cluster(address):
                port = _available_port(host, port)
            with in_own_process_groups(), with_lean_serve():
                stack.enter_context(session.session(address))
            # A Ray that is not ours may have other applications, which need the proxy.
            own_address, proxy = ((host, port), None) if session.is_own_session() else (None, (host, port))
            application = application_for(options, detector, own_address)
            self._deployed = stack.enter_context(deployed(application, proxy, options.settings.stall_timeout))
            self._running = stack.pop_all()
        atexit.register(self.close)  # which runs before Ray's own handler ends the replicas
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.needs_token = bool(options.token_hash)
        self._log_notes()

    def wait(self) -> None:
        """Block until the service is closed, and meanwhile log what it reports: new detectors, alarms and problems."""
        while not self._closed.wait(_NOTES_SECONDS):
            self._log_notes()

    def close(self) -> None:
        """Stop taking images, answer those that were taken, finish the log, and shut down."""
        if not self._closed.is_set():
            self._closed.set()
            atexit.unregister(self.close)
            with self._running:
                self._deployed.drain()
                self._log_notes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _log_notes(self) -> None:
        for note in self._deployed.take_notes():
            log.warning(note)


def serve(
    detector: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    out: str | os.PathLike[str] | None = None,
    token: str | None = None,
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
    max_queue: int = DEFAULT_MAX_QUEUE,
    max_pixels: int = DEFAULT_UPLOAD_PIXELS,
    settings: Settings | None = None,
) -> Service:
    """Start scoring images over HTTP in the background, and return once the service answers.

    `detector` is the output folder of a fit, or a saved detector; it switches to any new fit there. `out` is a result
    folder in which each day's images become a set. Any `host` but a loopback address needs a `token`, which defaults to
    $GRIC_RAY_TOKEN. Port 0 is any free one.
    """
    limits = {"max_body_bytes": max_body_bytes, "max_queue": max_queue, "max_pixels": max_pixels}
    options = ServiceOptions.of(detector, settings or Settings(), out=out, token=token, **limits)
    if not (options.token_hash or is_loopback(host)):
        raise InputError(
            f"other machines can reach --host {host}, so it needs a token; set {TOKEN_VARIABLE} or --token"
        )
    if not 0 <= port < 2**16:
        raise InputError(f"--port must be from 0 to 65535, not {port}")
    if not all(map(find_spec, ("fastapi", "uvicorn"))):
        raise InputError("the service needs the serve extra: pip install '.[serve]'")
    return Service(options, host, port)


def _available_port(host: str, port: int) -> int:
    """Return the port, or any for 0, if it is free. Ray Serve would share it with another service, and say nothing."""
    try:
        with listening_socket(host, port) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "the host is unknown"
        raise InputError(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from error
