"""Collects what a service has to tell its operator."""

import logging
from collections import deque

log = logging.getLogger(__name__)

_KEPT_NOTES = 100


class Notices:
    """Holds notes until the process that started the service prints them, and problems for as long as they last."""

    def __init__(self) -> None:
        self._notes: deque[str] = deque(maxlen=_KEPT_NOTES)
        self.problems: dict[str, str] = {}  # by what has the problem

    def note(self, message: str) -> None:
        log.warning(message)  # to the replica's own log, which is all there is under KubeRay
        self._notes.append(message)

    def take_notes(self) -> list[str]:
        return [self._notes.popleft() for _ in range(len(self._notes))]

    def set_problem(self, topic: str, message: str | None) -> None:
        """Report a problem once, or with None its end."""
        if message is None:
            self.problems.pop(topic, None)
        elif self.problems.get(topic) != message:
            self.problems[topic] = message
            self.note(message)
