"""What a result folder remembers of each set: its counts, its results, and which images they were made from."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self, TypeVar

from gric_ray.auditing.label_report import LabelReport
from gric_ray.data.sources.side_files import SideFile
from gric_ray.detection.verdicts.changes import describe
from gric_ray.detection.verdicts.whole_set import Verdict

Json = dict[str, Any]
T = TypeVar("T")


def from_known_keys(cls: type[T], data: Mapping[str, Any]) -> T:
    """Build a dataclass from JSON. Lists become tuples, and keys that it has no field for are ignored."""
    known = {entry.name for entry in fields(cls)}  # type: ignore[arg-type]
    return cls(**{key: tuple(v) if isinstance(v, list) else v for key, v in data.items() if key in known})


@dataclass(frozen=True)
class SourceRecord:
    """Where a source is now. Results and decisions refer to it by a key, which stays the same when it moves."""

    source: str
    root: str  # the folder that its ids start from
    past_roots: tuple[str, ...] = ()
    samples: Mapping[str, str] = field(default_factory=dict)  # a few files' sizes and times, to recognise it by


@dataclass(frozen=True)
class SetVersion:
    """Identifies the exact files that a result was made from: one source, at one moment.

    Their embeddings are stored under the name `set`, in the result `folder` if that is another one.
    """

    source_key: str
    version: str | None  # changes with any file or label; None where an earlier release left too little to tell
    kind: str  # how the images are packed; "embeddings" where the user gave only those; "served" for a service's log
    set: str
    folder: str | None = None
    exclude: tuple[str, ...] = ()  # the patterns with which the source was listed


@dataclass(frozen=True)
class StrayGroup:
    """Flagged images that resemble one another. `is_new` says, for a dated set, that no earlier day had such."""

    name: str
    words: tuple[str, ...]
    flagged: int
    examples: tuple[str, ...]
    is_new: bool | None = None


@dataclass(frozen=True, kw_only=True)
class BoxCounts:
    """What a box audit found in one set. `suspects` are the given and the proposed boxes that have any fault."""

    classes: Mapping[str, int] = field(default_factory=dict)  # the given boxes of each
    findings: Mapping[str, int] = field(default_factory=dict)  # by fault
    suspects: int = 0
    smaller_than_a_patch: int = 0
    crops: int = 0  # how many boxes were also judged by their crops
    crop_folder: str | None = None

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Any]], smaller_than_a_patch: int) -> Self:
        return cls(
            classes=dict(Counter(row["label"] or "" for row in rows if row.get("box"))),
            findings=dict(Counter(fault for row in rows for fault in row["faults"])),
            suspects=sum(bool(row["faults"]) for row in rows),
            smaller_than_a_patch=smaller_than_a_patch,
        )

    @property
    def total(self) -> int:
        return sum(self.classes.values())

    def __add__(self, other: "BoxCounts") -> "BoxCounts":
        return BoxCounts(
            classes=dict(Counter(self.classes) + Counter(other.classes)),
            findings=dict(Counter(self.findings) + Counter(other.findings)),
            suspects=self.suspects + other.suspects,
            smaller_than_a_patch=self.smaller_than_a_patch + other.smaller_than_a_patch,
            crops=self.crops + other.crops,
            crop_folder=self.crop_folder or other.crop_folder,
        )


@dataclass(frozen=True, kw_only=True)
class SetRecord:
    """A set that was listed and embedded. Its subclasses add scores or findings."""

    source: str
    root: str = ""
    kind: str
    listed: int
    failed: int
    ignored: int
    encoded: int
    incomplete: tuple[str, ...]
    failures: Mapping[str, int]
    kept_labels: tuple[str, ...] | None
    label_column: str | None = None
    labels_from: str | None = None  # the --label-column with which a source of images was listed
    ignores_labels: bool
    images: SetVersion
    masks: int = 0  # how many of the ignored files are masks of its images
    mask_rules: tuple[SideFile, ...] = ()  # where the masks of loose files lie
    excluded: int = 0  # how many of the ignored images --exclude left out
    exclude: tuple[str, ...] = ()  # for a set of embeddings, which has no listing: the patterns of the ids left out
    from_audit: str | None = None  # for a set that is what an audit kept: that audit's `inputs`
    decided_until: str | None = None  # the time of the last decision that went into it; "" if there was none yet

    @classmethod
    def from_json(cls, data: Json) -> Self:
        nested: Json = {"images": from_known_keys(SetVersion, data["images"])}
        nested["mask_rules"] = [SideFile(*rule) for rule in data.get("mask_rules", ())]
        if data.get("verdict"):
            nested["verdict"] = Verdict(**data["verdict"])
        if report := data.get("label_report"):
            nested["label_report"] = LabelReport.from_json(report)
        if boxes := data.get("boxes"):
            nested["boxes"] = from_known_keys(BoxCounts, boxes)
        if "groups" in data:
            nested["groups"] = [from_known_keys(StrayGroup, group) for group in data["groups"]]
        return from_known_keys(cls, data | nested)

    def to_json(self) -> Json:
        data = asdict(self)
        for group in data.get("groups") or ():
            if group["is_new"] is None:
                del group["is_new"]
        for change in (data.get("verdict") or {}).get("changes", ()):
            if change["share"] is None:
                del change["share"]
        data = {key: value for key, value in data.items() if value or key not in _LEFT_OUT_IF_EMPTY}
        return {key: value for key, value in data.items() if value is not None or key not in _LEFT_OUT_IF_NONE}

    def extended(self, cls: type[T], **more: Any) -> T:
        """Return this record as one of a subclass, with that subclass's fields."""
        return cls(**{entry.name: getattr(self, entry.name) for entry in fields(SetRecord)} | more)


_LEFT_OUT_IF_EMPTY = ("labels_from", "masks", "mask_rules", "excluded", "exclude", "boxes")
_LEFT_OUT_IF_NONE = ("verdict", "drift", "groups", "from_audit", "decided_until", "adaptation", "label_report")


@dataclass(frozen=True, kw_only=True)
class ResultRecord(SetRecord):
    """A set with a row of results for each image, which can be reviewed and exported."""

    columns: tuple[str, ...] = ()  # the user's own, carried along from the source
    date: str | None = None
    groups: tuple[StrayGroup, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class ScoredRecord(ResultRecord):
    """A set that the folder's detector has scored. The rates are None while its flags are being derived."""

    scored: int = 0
    flagged: int = 0
    accuracy: float | None = None
    adapted: bool = False  # whether --adapt was given; it leaves the scores of some sets as they are
    adaptation: int | None = None  # the version of its method, where that is not the first
    false_alarm_rate: float | None = None
    false_discovery_rate: float | None = None
    verdict: Verdict | None = None
    drift: Mapping[str, float] | None = None

    @property
    def inputs(self) -> tuple[object, ...]:
        """Everything but the detector that the scores depend on. Equal inputs give the same scores again."""
        reading = self.kept_labels, self.label_column, self.ignores_labels, self.columns, self.exclude
        images = self.images.source_key, self.images.version, self.from_audit, self.decided_until
        return *images, self.date, self.adapted, self.adaptation, *reading


@dataclass(frozen=True, kw_only=True)
class AuditRecord(ResultRecord):
    """A set that was audited. `audited_with` has the version of each set that was judged together with it."""

    audited: int
    clean: int
    findings: Mapping[str, int]
    has_pixels: bool
    label_report: LabelReport | None = None
    names: Mapping[str, str]  # class names that the source gives its labels
    basis: Mapping[str, Any]  # the sources and settings, for people to read
    inputs: str = ""  # a digest of all that the findings depend on
    audited_with: Mapping[str, str | None] = field(default_factory=dict)
    boxes: BoxCounts | None = None  # with --boxes


@dataclass(frozen=True, kw_only=True)
class DayRecord:
    """One row of `gric-ray history`: the verdict on a checked set, which outlives its scores."""

    set: str
    date: str | None
    scored: int
    flagged: int
    abnormal: bool | None = None
    p_value: float | None = None
    kind: str | None = None  # normal, strays or shift
    strays_estimate: int | None = None
    strays_at_least: int | None = None
    expected_false_flags: float | None = None
    new_kinds: str | None = None
    detector: str | None = None
    changes: str | None = None  # in words

    @classmethod
    def of(cls, name: str, record: ScoredRecord, detector: str | None) -> Self:
        verdict: Json = (
            asdict(record.verdict) | {"changes": describe(record.verdict.changes) or None} if record.verdict else {}
        )
        return cls(
            set=name,
            date=record.date,
            scored=record.scored,
            flagged=record.flagged,
            new_kinds="; ".join(group.name for group in record.groups or () if group.is_new) or None,
            detector=detector,
            **verdict,
        )

    @property
    def in_words(self) -> str | None:
        """The verdict as the terminal prints it, if the set has one."""
        values: Json = {entry.name: getattr(self, entry.name) for entry in fields(Verdict)} | {"changes": ()}
        return str(Verdict(**values)) if self.kind else None
