"""Progress in images: a bar on a terminal, and a line now and then in a log."""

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

_LINE_EVERY_SECONDS = 20


@contextlib.contextmanager
def progress(
    action: str, total: int, count: Callable[[], int], *, unlisted: int = 0, waits_for: Callable[[], str] | None = None
) -> Iterator[None]:
    """Asks `count` every second until the block ends. `total` leaves out what `unlisted` tars hold."""
    amounts = [f"{total:,} images"] * bool(total) + [f"{unlisted:,} tar" + "s" * (unlisted > 1)] * bool(unlisted)
    log.info("%s %s", action, " and ".join(amounts))
    of_total = "" if unlisted else f" of {total:,}"
    on_terminal = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    finished = threading.Event()

    def watch() -> None:
        start = said = time.monotonic()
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
                    stall.end()
                    before = done
                elif waits_for:
                    stall.say(waits_for)
                    continue
                if not on_terminal and time.monotonic() - said > _LINE_EVERY_SECONDS:
                    said = time.monotonic()
                    log.info("  %s%s images, %.1f a second", f"{done:,}", of_total, done / (said - start))

    watcher = threading.Thread(target=contextvars.copy_context().run, args=[watch], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join(2)
