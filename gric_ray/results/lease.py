"""One writer at a time for a result folder, on any store.

A job writes a claim under a name of its own, and holds the folder if it then finds no other. That takes only a store
whose listings show what was written, and no lock or conditional write. The holder shows that it lives by rewriting a
second file; a rival watches that file instead of comparing clocks.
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
from typing import Any

import psutil

from gric_ray.errors import GricRayError, InputError
from gric_ray.io import files

PATIENCE_SECONDS = 30.0

_BEATS = 15  # within that patience
_CLAIM = re.compile(r"\.gric-ray-lease-[0-9a-f]{32}\.json")


@dataclass(frozen=True)
class Lease:
    url: str

    def require(self) -> None:
        """Called before a write. A holder that was cut off for long may have been taken for dead."""
        if files.read_if_present(self.url) is None:
            folder = self.url.rpartition("/")[0]
            raise GricRayError(f"this job no longer holds {folder}: another took it over, or the folder was removed")


@contextlib.contextmanager
def leased(folder: str, *, patience: float = PATIENCE_SECONDS) -> Iterator[Lease]:
    """Refuses a folder that a living job holds. A folder made only for the lease goes with it."""
    is_new = files.is_local(folder) and not os.path.exists(folder)
    url, ended = f"{folder}/.gric-ray-lease-{uuid.uuid4().hex}.json", threading.Event()

    def beat() -> None:
        while not ended.wait(patience / _BEATS):
            with contextlib.suppress(GricRayError, OSError):  # the job's own writes report a failing store
                files.write(_beat_of(url), uuid.uuid4().hex.encode())

    heart = threading.Thread(target=beat, daemon=True)
    try:
        _claim(folder, url, patience)
        heart.start()
        yield Lease(url)
    finally:
        ended.set()
        with contextlib.suppress(GricRayError, OSError):  # a claim that stays behind is that of a dead job
            if heart.is_alive():
                heart.join()
                _remove(url)
            if is_new:
                os.rmdir(folder)


def _claim(folder: str, url: str, patience: float) -> None:
    while True:
        for rival in _claims(folder):
            if holder := _living_holder(rival, patience):
                raise InputError(
                    f"{folder} is in use by the job of {holder['user']} on {holder['host']} "
                    f"(process {holder['process']}, since {holder['since']}); wait for it, or choose another --out"
                )
            _remove(rival)
        files.write(url, json.dumps(_this_process()).encode())
        if _claims(folder) == [url]:
            return
        files.remove(url)  # two came at once, and neither knows what the other saw
        time.sleep(random.SystemRandom().uniform(0, patience / _BEATS))


def _claims(folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in files.sizes(folder) if _CLAIM.fullmatch(name)]


def _living_holder(url: str, patience: float) -> dict[str, Any] | None:
    if (claim := files.read_if_present(url)) is None:
        return None
    holder: dict[str, Any] = json.loads(claim)
    if holder["machine"] == _machine() and holder["process"] != os.getpid():
        time.sleep(min(0.2, patience))  # a rival that is about to give way is no holder
        return holder if _started(holder["process"]) == holder["started"] and files.read_if_present(url) else None
    first, deadline = files.read_if_present(_beat_of(url)), time.monotonic() + patience
    while time.monotonic() < deadline and files.read_if_present(url):
        if files.read_if_present(_beat_of(url)) not in (first, None):
            return holder
        time.sleep(patience / _BEATS / 4)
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
        "machine": _machine(),
        "started": _started(os.getpid()),
    }


def _machine() -> list[str]:
    """Equal where process ids mean the same. Containers may share a host name, but not these."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):
        marks += [os.readlink("/proc/self/ns/pid"), files.read("/proc/sys/kernel/random/boot_id").decode()]
    return marks


def _started(pid: int) -> float | None:
    """Tells a process from a later one with its id. Counted from boot, so that setting the clock changes nothing."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time(), 1)
    return None


def _beat_of(url: str) -> str:
    return url.removesuffix(".json") + ".beat"


def _remove(url: str) -> None:
    files.remove(url)
    files.remove(_beat_of(url))
