"""What a job has to say in run.json."""

import logging
import time
from typing import Any

from gric_ray.engine.timer import StageTimer

log = logging.getLogger(__name__)


class Journal:
    def __init__(self) -> None:
        self.timer, self.started_at = StageTimer(), time.time()
        self.notes: list[str] = []
        self.facts: dict[str, Any] = {}

    def note(self, *messages: str | None) -> None:
        for message in messages:
            if message and message not in self.notes:
                self.notes.append(message)
                log.warning(message)
