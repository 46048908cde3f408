"""Logs a service's answers: to the journal every two seconds, and from there to the day's set now and then."""

import asyncio
import contextlib
import itertools
from collections import deque
from functools import partial

from gric_ray.engine.serve.encoders import run_aside
from gric_ray.errors import GricRayError, StorageError, first_line
from gric_ray.jobs.traffic import publish
from gric_ray.results.layout import FolderLayout
from gric_ray.results.traffic.journal import MAX_ROWS, Entry, waiting_files
from gric_ray.serving.detector_watch import ServedDetector
from gric_ray.serving.notices import Notices

WRITE_SECONDS = 2  # what a kill can lose
MAX_UNWRITTEN = 10_000

_PUBLISH_SECONDS = 300  # each publication takes seconds of CPU time, and adds files to the set


class Recorder:
    """Keeps answers in memory until they are written. While the store fails, they wait there."""

    def __init__(self, out: str, notices: Notices) -> None:
        self._out, self._notices = out, notices
        self._unwritten: deque[tuple[ServedDetector, Entry]] = deque()
        self._closing = asyncio.Event()
        self._loops = [asyncio.create_task(loop) for loop in (self._keep_writing(), self._keep_publishing())]

    @property
    def is_full(self) -> bool:
        """Whether so many answers are unwritten that no more may be given."""
        return len(self._unwritten) >= MAX_UNWRITTEN

    def add(self, detector: ServedDetector, entry: Entry) -> None:
        self._unwritten.append((detector, entry))

    async def close(self) -> None:
        """Write and publish everything. Raises StorageError if some answers cannot be written."""
        self._closing.set()
        await asyncio.gather(*self._loops)
        await self._write()
        if self._unwritten:
            lost = len(self._unwritten)
            raise StorageError(f"{lost:,} of the answers are not in the log. {self._notices.problems['journal']}")
        await self._publish()

    async def _keep_writing(self) -> None:
        while await self._is_open_after(WRITE_SECONDS):
            await self._write()
        await self._write()  # at once, since a publication may keep `close` waiting

    async def _keep_publishing(self) -> None:
        while await self._is_open_after(_PUBLISH_SECONDS):
            await self._publish()

    async def _is_open_after(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._closing.wait(), seconds)
        return not self._closing.is_set()

    async def _write(self) -> None:
        """Write the waiting answers. A write that only seemed to fail repeats rows, which publishing drops."""
        waiting = list(self._unwritten)
        try:
            for detector, pairs in itertools.groupby(waiting, key=lambda pair: pair[0]):
                assert detector.journal
                while entries := [entry for _, entry in itertools.islice(pairs, MAX_ROWS)]:
                    schema, encoder = detector.prepared.schema, detector.prepared.encoder
                    await asyncio.to_thread(detector.journal.write, entries, schema, encoder)
                    for _ in entries:
                        self._unwritten.popleft()
        except Exception as error:  # nothing may end the loop, and the service stops answering if it keeps failing
            self._notices.set_problem("journal", f"The log cannot be written: {first_line(error)}.")
        else:
            self._notices.set_problem("journal", None)

    async def _publish(self) -> None:
        """Add the journal to the days' sets."""
        try:
            if await asyncio.to_thread(waiting_files, FolderLayout(self._out)):
                await run_aside(partial(publish, self._out))
        except (GricRayError, OSError) as error:
            self._notices.set_problem("sets", f"The latest answers wait in the journal: {first_line(error)}.")
        else:
            self._notices.set_problem("sets", None)
