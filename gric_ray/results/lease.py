"""Locks a result folder with a lease, so that only one job at a time writes to it, on any store.

A job writes a lease file under a unique name, and holds the folder if it then finds no other. This only needs a store
whose listings show what was written, and no lock or conditional write. The holder keeps rewriting a heartbeat file,
which a competing job watches for changes, so that no clocks are compared.
"""

import contextlib
import getpass
import json
import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from gric_ray.errors import GricRayError, InputError
from gric_ray.io import files

PATIENCE_SECONDS = 30.0

_HEARTBEATS = 15  # per PATIENCE_SECONDS
_LEASE_FILE = re.compile(r"\.gric-ray-lease-[0-9a-f]{32}\.json")


@dataclass(frozen=True)
class Lease:
    """A job's hold on a result folder."""

    url: str

    def require(self) -> None:
        """Check, before a write, that the lease is still held. A job that was cut off for long may have lost it."""
        if files.read_if_present(self.url) is None:
            folder = self.url.rpartition("/")[0]
            raise GricRayError(f"this job no longer holds {folder}: another took it over, or the folder was removed")


@contextlib.contextmanager
def leased(folder: str, *, patience: float = PATIENCE_SECONDS) -> Iterator[Lease]:
    """Hold the lease on `folder` within the block, or raise an error if a running job holds it.

    A holder counts as dead after `patience` seconds without a heartbeat. A folder that was created only for the lease
    is removed with it.
    """
    created = [path for path in (Path(folder), *Path(folder).parents) if files.is_local(folder) and not path.exists()]
    url, ended = f"{folder}/.gric-ray-lease-{uuid.uuid4().hex}.json", threading.Event()

    def send_heartbeats() -> None:
        while not ended.wait(patience / _HEARTBEATS):
            with contextlib.suppress(GricRayError, OSError):  # the job's own writes report a failing store
                files.write(_heartbeat_url(url), uuid.uuid4().hex.encode())

    heartbeat = threading.Thread(target=send_heartbeats, daemon=True)
    try:
        _acquire(folder, url, patience)
        heartbeat.start()
        yield Lease(url)
    finally:
        ended.set()
        with contextlib.suppress(GricRayError, OSError):  # a lease file left behind is treated as a dead job's
            if heartbeat.is_alive():
                heartbeat.join()
                _remove(url)
            for path in created:
                path.rmdir()


def _acquire(folder: str, url: str, patience: float) -> None:
    """Take the lease, removing those of dead jobs, and retrying if another job tries at the same moment."""
    while True:
        for other in _lease_files(folder):
            if holder := _living_holder(other, patience):
                raise InputError(
                    f"{folder} is in use by the job of {holder['user']} on {holder['host']} "
                    f"(process {holder['process']}, since {holder['since']}); wait for it, or choose another --out"
                )
            _remove(other)
        files.write(url, json.dumps(_this_process()).encode())
        if _lease_files(folder) == [url]:
            return
        files.remove(url)  # two jobs tried at once and neither knows what the other saw, so both back off
        time.sleep(random.SystemRandom().uniform(0, patience / _HEARTBEATS))


def _lease_files(folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in files.sizes(folder) if _LEASE_FILE.fullmatch(name)]


def _living_holder(url: str, patience: float) -> dict[str, Any] | None:
    """Return the record of a lease's holder if it is still running, else None.

    A process on this machine is checked directly. Any other has `patience` seconds to show a heartbeat.
    """
    if (record := files.read_if_present(url)) is None:
        return None
    holder: dict[str, Any] = json.loads(record)
    if holder["machine"] == _machine_id() and holder["process"] != os.getpid():
        time.sleep(min(0.2, patience))  # gives a competing job time to back off
        return holder if _start_time(holder["process"]) == holder["started"] and files.read_if_present(url) else None
    first, deadline = files.read_if_present(_heartbeat_url(url)), time.monotonic() + patience
    while time.monotonic() < deadline and files.read_if_present(url):
        if files.read_if_present(_heartbeat_url(url)) not in (first, None):
            return holder
        time.sleep(patience / _HEARTBEATS / 4)
    return None


def _this_process() -> dict[str, Any]:
    user = str(os.getuid())
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    return {
        "user": user,
        "host": socket.gethostname(),
        "process": os.getpid(),
        "since": f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC",
        "machine": _machine_id(),
        "started": _start_time(os.getpid()),
    }


def _machine_id() -> list[str]:
    """Identify the space in which process ids are unique. A host name is not enough, as containers may share one."""
    identifiers = [socket.gethostname()]
    with contextlib.suppress(OSError):
        identifiers += [os.readlink("/proc/self/ns/pid"), files.read("/proc/sys/kernel/random/boot_id").decode()]
    return identifiers


def _start_time(pid: int) -> float | None:
    """Return a process's start time, which tells it from a later process with the same id. None if it has ended.

    The time is counted from boot, so that setting the clock does not change it.
    """
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time(), 1)
    return None


def _heartbeat_url(url: str) -> str:
    return url.removesuffix(".json") + ".beat"


def _remove(url: str) -> None:
    files.remove(url)
    files.remove(_heartbeat_url(url))
