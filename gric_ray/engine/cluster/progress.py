"""Shows how many images are done: as a bar on a terminal, and as an occasional line in a log."""

import contextlib
import contextvars
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

from gric_ray.engine.cluster.stalls import Stall

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 20


@contextlib.contextmanager
def progress(
    action: str, total: int, count: Callable[[], int], *, unlisted: int = 0, waits_for: Callable[[], str] | None = None
) -> Iterator[None]:
    """Show progress while the block runs, polling `count` every second.

    `total` excludes the images in the `unlisted` tars, which have not been counted yet. While the count stands still,
    `waits_for` describes what the job is waiting for.
    """
    amounts = [f"{n:,} {noun}{'s' * (n > 1)}" for n, noun in ((total, "image"), (unlisted, "tar")) if n]
    log.info("%s %s", action, " and ".join(amounts))
    of_total = "" if unlisted else f" of {total:,}"
    on_terminal = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    finished = threading.Event()

    def watch() -> None:
        start = last_logged = time.monotonic()
        stall, before = Stall(), 0
        # The count is lost when Ray goes down, and the job itself reports that.
        with (
            tqdm(total=None if unlisted else total, unit=" images", leave=False, disable=not on_terminal) as bar,
            contextlib.suppress(Exception),
        ):
            while not finished.wait(1):
                done = count()
                bar.update(done - bar.n)
                if done > before:
                    stall.reset()
                    before = done
                elif waits_for:
                    stall.warn_if_due(waits_for)
                    continue
                if not on_terminal and time.monotonic() - last_logged > _LOG_INTERVAL_SECONDS:
                    last_logged = time.monotonic()
                    noun = "image" if (done if unlisted else total) == 1 else "images"
                    log.info("  %s%s %s, %.1f a second", f"{done:,}", of_total, noun, done / (last_logged - start))

    watcher = threading.Thread(target=contextvars.copy_context().run, args=[watch], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join(2)
