"""The service's counters, in Prometheus's format."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, generate_latest

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_OUTCOMES = ("passed", "flagged", "failed")


class Metrics:
    """Counts requests and images as they come. The gauges are read from the status when they are asked for."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "gric_ray", "registry": self._registry}
        self._requests = Counter("requests", "Requests to /score, by HTTP status", ["status"], **own)
        self._images = Counter("images", "Answered images, by outcome", ["outcome"], **own)
        self._seconds = Histogram("request_seconds", "Time to answer a request with scores", buckets=_SECONDS, **own)
        self._detector = Info("detector", "The detector that answers", **own)
        self._abnormal = Gauge("abnormal", "1 while the latest images are abnormal", **own)
        self._evidence = Gauge("evidence", "Evidence for strays; 1 or more is an alarm", **own)
        self._queued = Gauge("queued_images", "Images that wait for their answer", **own)
        self._problems = Gauge("problems", "Problems with the detector or the log, which /status names", **own)
        for outcome in _OUTCOMES:
            self._images.labels(outcome)

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        if status == 200:
            self._seconds.observe(seconds)

    def count_image(self, row: dict[str, Any]) -> None:
        self._images.labels("failed" if row["error"] else "flagged" if row["is_ood"] else "passed").inc()

    def exposition(self, status: dict[str, Any]) -> bytes:
        """Return the body of /metrics, given that of /status."""
        self._detector.info({"detector": status["detector"]})
        self._abnormal.set(status["abnormal"])
        self._evidence.set(status["evidence"])
        self._queued.set(status["queued"])
        self._problems.set(len(status["problems"]))
        return generate_latest(self._registry)
