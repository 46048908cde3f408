"""Keeps the verdict on the latest images that one detector has scored, for /status."""

from collections import deque
from datetime import UTC, datetime
from typing import Any

from gric_ray.detection.detector import Detector
from gric_ray.detection.fitting.calibration import achieved_rate
from gric_ray.detection.verdicts.sequential import LEVEL, SequentialTest

_RECENT_IMAGES = 1000
_GUARANTEE = (
    f"If images are independent and like the calibration images, the chance of ever being called abnormal is at most "
    f"{LEVEL:.0%} for each detector and start of the service, however often this is read."
)


class Monitor:
    """Runs the sequential test on a detector's answers, and counts them."""

    def __init__(self, detector: Detector) -> None:
        calibration_images = len(detector.calibration[detector.verdict])
        self.test = SequentialTest(calibration_images)
        self._chance = achieved_rate(calibration_images, detector.false_alarm_rate)
        self._since, self._flagged, self._failed = _now(), 0, 0
        self._recent_flags: deque[bool] = deque(maxlen=_RECENT_IMAGES)
        self._abnormal_since: str | None = None

    def add(self, row: dict[str, Any]) -> None:
        """Count one answer."""
        if row["error"]:
            self._failed += 1
            return
        self._flagged += row["is_ood"]
        self._recent_flags.append(row["is_ood"])
        self.test.add(row["p_value"])
        self._abnormal_since = (self._abnormal_since or _now()) if self.test.is_abnormal else None

    def status(self) -> dict[str, Any]:
        recent = len(self._recent_flags)
        return {
            "verdict": "abnormal" if self.test.is_abnormal else "normal",
            "abnormal": self.test.is_abnormal,
            "abnormal_since": self._abnormal_since,
            "evidence": self.test.evidence,
            "guarantee": _GUARANTEE,
            "since": self._since,
            "scored": self.test.images,
            "flagged": self._flagged,
            "failed": self._failed,
            "latest": {
                "scored": recent,
                "flagged": sum(self._recent_flags),
                "expected_by_chance": round(recent * self._chance, 1),
            },
        }


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
