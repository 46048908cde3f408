"""Turns failures of Ray, its workers and its disk into one-line errors for the user."""

import _thread
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ray._common.utils import get_default_system_temp_dir
from ray.exceptions import RayError, RayTaskError, UserCodeException

from gric_ray.errors import GricRayError, StorageError, first_line

_MIN_FREE_BYTES = 4 << 20
_POLL_SECONDS = 10


def require_ray_disk_space() -> None:
    """Raise an error if Ray's temporary folder is full.

    On a full disk, Ray's processes die while writing their logs and do not report the cause.
    """
    folder = get_default_system_temp_dir()
    if os.path.isdir(folder) and shutil.disk_usage(folder).free < _MIN_FREE_BYTES:
        raise StorageError(f"no space left in {folder}, where Ray keeps its files; free some, or set RAY_TMPDIR")


@contextmanager
def disk_monitor() -> Iterator[None]:
    """Stop the block with a `StorageError` if Ray's temporary folder fills up.

    When a new worker cannot open its log, Ray waits for it for ever, and only an interrupt ends that wait.
    """
    ended, found = threading.Event(), list[StorageError]()

    def watch() -> None:
        while not (found or ended.wait(_POLL_SECONDS)):
            try:
                require_ray_disk_space()
            except StorageError as error:
                found.append(error)
                _thread.interrupt_main()

    def interrupt_if_full(*_: object) -> None:
        if found:
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    # A job that a script started with `&` ignores SIGINT, and `interrupt_main` would then do nothing.
    if ignores_interrupts := is_main and signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupt_if_full)
    if is_main:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except KeyboardInterrupt:
        if found:
            raise found[0] from None
        raise
    finally:
        ended.set()
        if ignores_interrupts:
            signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def translating_ray_errors() -> Iterator[None]:
    """Translate Ray's exceptions: unwrap our own errors from tasks, and report lost workers in one line.

    Any other exception is a bug, and keeps its traceback.
    """
    try:
        yield
    except RayError as error:
        causes = [cause for cause in _causes(error) if not isinstance(cause, RayTaskError | UserCodeException)]
        if ours := next((cause for cause in causes if isinstance(cause, GricRayError)), None):
            raise type(ours)(*ours.args) from None  # a fresh one, without the notes that Ray adds
        require_ray_disk_space()
        if causes and isinstance(causes[0], RayError | MemoryError):
            reason = first_line(causes[0]).rstrip(".")
            raise GricRayError(f"Ray lost part of the job ({reason}); the same command goes on from here") from error
        if causes and isinstance(causes[0], OSError):
            raise StorageError(f"on a worker: {first_line(causes[0])}") from error
        raise


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = getattr(error, "cause", None) or error.__cause__
