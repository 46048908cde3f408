"""Holds the detector that answers, and switches to a new one when its file changes."""

import asyncio
import time
from dataclasses import dataclass

from gric_ray.detection.detector import Detector
from gric_ray.detection.fitting.calibration import shortfall
from gric_ray.engine.serve.encoders import Encoders
from gric_ray.engine.serve.messages import Prepared, SharedDetector
from gric_ray.errors import first_line
from gric_ray.models.pipeline import for_single_images
from gric_ray.results.fingerprints import state_at
from gric_ray.results.same_fit import fit_digest
from gric_ray.results.traffic.journal import Journal
from gric_ray.serving.monitor import Monitor
from gric_ray.serving.notices import Notices
from gric_ray.serving.options import ServiceOptions

POLL_SECONDS = 2
_RETRY_SECONDS = 30


@dataclass(frozen=True, eq=False)
class ServedDetector:
    """A detector that the replicas can score with. `name` is its fit's digest, as run.json and `history` show it."""

    name: str
    false_alarm_rate: float
    shared: SharedDetector
    prepared: Prepared
    monitor: Monitor
    journal: Journal | None


class DetectorWatch:
    """Replaces `current` only once a replica has loaded the new detector, so that no request waits or fails for it."""

    current: ServedDetector

    def __init__(self, options: ServiceOptions, encoders: Encoders, notices: Notices) -> None:
        self._options, self._encoders, self._notices = options, encoders, notices
        self._state: list[str | None] = []  # of the files when they were last read
        self._retry_at = float("inf")

    async def start(self) -> None:
        self._state = await asyncio.to_thread(self._state_now)
        self.current = await self._serve(*await asyncio.to_thread(self._read))

    async def run(self) -> None:
        """Look for a new detector until this is cancelled."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self._switch_if_changed()
            except Exception as error:  # whatever is wrong with the new one, the old one must go on answering
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                problem = f"Still answering with the detector {self.current.name}: {first_line(error)}."
                self._notices.set_problem("detector", problem)

    async def _switch_if_changed(self) -> None:
        state = await asyncio.to_thread(self._state_now)
        if state == self._state and time.monotonic() < self._retry_at:
            return
        self._state, self._retry_at = state, float("inf")
        detector, name = await asyncio.to_thread(self._read)
        if (name, detector.false_alarm_rate) != (self.current.name, self.current.false_alarm_rate):
            self.current = await self._serve(detector, name)
        self._notices.set_problem("detector", None)

    async def _serve(self, detector: Detector, name: str) -> ServedDetector:
        shared, prepared = await self._encoders.prepare(detector)
        journal, rate = await asyncio.to_thread(self._options.journal_for, detector), detector.false_alarm_rate
        self._notices.note(f"Answering with the detector {name}, at a false-alarm rate of {rate:g}.")
        for note in filter(None, [*prepared.notes, shortfall(len(detector.calibration[detector.verdict]), rate)]):
            self._notices.note(note)
        return ServedDetector(name, rate, shared, prepared, Monitor(detector), journal)

    def _read(self) -> tuple[Detector, str]:
        detector = for_single_images(Detector.load(self._options.detector), self._options.settings)
        return detector, fit_digest(detector)

    def _state_now(self) -> list[str | None]:
        return [state_at(f"{self._options.detector}/{name}") for name in ("detector.json", "detector/detector.json")]
