"""Collects the notes and timings of a job, for the terminal and for run.json."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from gric_ray.engine.timer import StageTimer

log = logging.getLogger(__name__)


class RunLog:
    def __init__(self) -> None:
        self.timer, self.started_at = StageTimer(), time.time()
        self.notes: list[str] = []
        self.encoding: Mapping[str, Any] | None = None  # where the time of the encoding stage went
        self.altered_copies: int | None = None  # how many the fit encoded

    def note(self, *messages: str | None) -> None:
        """Warn of each message, once."""
        for message in messages:
            if message and message not in self.notes:
                self.notes.append(message)
                log.warning(message)
