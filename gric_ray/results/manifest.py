"""The state of a whole result folder, as gric-ray.json and run.json store it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.detection.detector import Detector
from gric_ray.results.layout import AUDIT, SCORES, TRUSTED
from gric_ray.results.records import (
    AuditRecord,
    DayRecord,
    Json,
    ResultRecord,
    ScoredRecord,
    SetRecord,
    SetVersion,
    SourceRecord,
    from_known_keys,
)
from gric_ray.results.same_fit import fit_digest


@dataclass(frozen=True, kw_only=True)
class DetectorSummary:
    """What run.json says of the detector. `fit` is the same wherever that fit is used, at any rate."""

    fit: str
    detectors: tuple[str, ...]
    false_alarm_rate: float
    k: int
    fit_images: int
    calibration_images: int
    false_alarms_by_class: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    @classmethod
    def of(cls, detector: Detector) -> Self:
        by_class = detector.false_alarms_by_class()
        return cls(
            fit=fit_digest(detector),
            detectors=tuple(detector.methods),
            false_alarm_rate=detector.false_alarm_rate,
            k=detector.mask.k,
            fit_images=detector.fit_count,
            calibration_images=len(detector.calibration[detector.verdict]),
            false_alarms_by_class={label: {"images": n, "flagged": k} for label, (n, k) in by_class.items()},
        )


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The last job that finished in a folder. `latest` names the sets that it worked on."""

    versions: Mapping[str, str] = field(default_factory=lambda: {"gric-ray": "0.1.0"})
    settings: Mapping[str, Any] = field(default_factory=dict)
    encoder: EncoderSpec | None = None
    latest: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    started_at: float = 0
    encoding: Mapping[str, Any] | None = None  # where the encoding time went; empty if nothing was left to encode
    altered_copies: int | None = None  # how many altered copies of trusted images its fit encoded
    detector_from: str | None = None  # the folder of the job that fitted the detector, if that is another one
    metrics: tuple[Json, ...] | None = None
    detector: DetectorSummary | None = None
    timings: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def from_json(cls, data: Json) -> Self:
        detector = data.get("detector") and from_known_keys(DetectorSummary, data["detector"])
        return from_known_keys(cls, data | {"encoder": _encoder(data), "detector": detector})

    def to_json(self) -> Json:
        data = {key: value for key, value in asdict(self).items() if value is not None}
        return data | {"encoder": self.encoder and self.encoder.to_json()}


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """Everything that a folder remembers between commands."""

    sets: Mapping[str, SetRecord] = field(default_factory=dict)
    audits: Mapping[str, AuditRecord] = field(default_factory=dict)
    is_audit_unfinished: bool = False
    sources: Mapping[str, SourceRecord] = field(default_factory=dict)  # by key
    listed: Mapping[str, SetVersion] = field(default_factory=dict)  # what listing/ and errors/ hold under each name
    encoder: EncoderSpec | None = None
    detector: str | None = None  # the digest of the fit that gave the scores
    fitted_with: Mapping[str, Any] | None = None  # the fit's settings, if it was made in this folder
    days: tuple[DayRecord, ...] = ()  # of scores that have moved to history/
    run: RunRecord = field(default_factory=RunRecord)
    location: str | None = None  # where the folder was when this was written

    @property
    def scored(self) -> dict[str, ScoredRecord]:
        return {name: record for name, record in self.sets.items() if isinstance(record, ScoredRecord)}

    @property
    def results(self) -> dict[str, Mapping[str, ResultRecord]]:
        """The scored and the audited sets, by the part of the folder that holds their rows."""
        parts: dict[str, Mapping[str, ResultRecord]] = {SCORES: self.scored, AUDIT: self.audits}
        return {part: records for part, records in parts.items() if records}

    @property
    def false_discovery_rate(self) -> float | None:
        """The rate by which the folder's sets are flagged, if they are flagged by one."""
        return next(filter(None, (record.false_discovery_rate for record in self.scored.values())), None)

    @property
    def daily_verdicts(self) -> list[DayRecord]:
        """A row for each checked set and date, in order of date, including those that an earlier detector scored."""
        fit = self.run.detector.fit if self.run.detector else None
        current = (DayRecord.of(name, record, fit) for name, record in self.scored.items() if name not in TRUSTED)
        days = {(day.set, day.date): day for day in (*self.days, *current)}
        return sorted(days.values(), key=lambda day: day.date or "")

    @classmethod
    def from_json(cls, data: Json) -> Self:
        sets = data.get("sets", {})
        nested = {
            "sets": {name: (ScoredRecord if "scored" in r else SetRecord).from_json(r) for name, r in sets.items()},
            "audits": {name: AuditRecord.from_json(record) for name, record in data.get("audits", {}).items()},
            "sources": {key: from_known_keys(SourceRecord, record) for key, record in data.get("sources", {}).items()},
            "listed": {name: from_known_keys(SetVersion, version) for name, version in data.get("listed", {}).items()},
            "encoder": _encoder(data),
            "days": [from_known_keys(DayRecord, day) for day in data.get("days", ())],
            "run": RunRecord.from_json(data.get("run", {})),
        }
        return from_known_keys(cls, data | nested)

    def to_json(self) -> Json:
        return self._results_json() | {
            "is_audit_unfinished": self.is_audit_unfinished,
            "sources": {key: asdict(record) for key, record in self.sources.items()},
            "listed": {name: asdict(version) for name, version in self.listed.items()},
            "encoder": self.encoder and self.encoder.to_json(),
            "detector": self.detector,
            "fitted_with": self.fitted_with,
            "days": [asdict(day) for day in self.days],
            "run": self.run.to_json(),
            "location": self.location,
        }

    def to_run_json(self) -> Json:
        """Return the contents of run.json, which is the part of the manifest that users read."""
        return self.run.to_json() | self._results_json()

    def _results_json(self) -> Json:
        data = {"sets": {name: record.to_json() for name, record in self.sets.items()}}
        return data | ({"audits": {name: r.to_json() for name, r in self.audits.items()}} if self.audits else {})


def _encoder(data: Json) -> EncoderSpec | None:
    return EncoderSpec.from_json(data["encoder"]) if data.get("encoder") else None
