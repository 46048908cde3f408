"""Checks and stores the decisions that arrive from the page."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from gric_ray.errors import InputError
from gric_ray.results.decisions import CHOICES, RELABEL, DecisionLog
from gric_ray.results.writer import FolderWriter
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.open_result import OpenResult
from gric_ray.reviewing.queries import Row
from gric_ray.reviewing.session import ReviewSession, UnknownImageError

MAX_AT_ONCE = 50_000


class Image(NamedTuple):
    """Identifies one image. Without a date and a version, it is the one that its set has now."""

    part: str
    set: str
    id: str
    date: str | None = None
    version: str | None = None

    @classmethod
    def of(cls, row: Any) -> "Image":
        if not (isinstance(row, dict) and all(_is_text(row.get(key)) for key in ("part", "set", "id"))):
            raise InputError("A decision needs a part, a set and an id.")
        date, version = (str(row[key]) if row.get(key) else None for key in ("date", "version"))
        return cls(row["part"], row["set"], row["id"], date, version)


class Decision(NamedTuple):
    """A decision, with the new label if it is to relabel. None makes an image undecided."""

    decision: str | None = None
    label: str | None = None


def parse_decisions(body: Any, **shared: str) -> dict[Image, Decision]:
    """Read a request's list of decisions. `shared` gives fields that its rows may leave out."""
    if not isinstance(body, list) or not 0 < len(body) <= MAX_AT_ONCE:
        raise InputError(f"Send from 1 to {MAX_AT_ONCE:,} decisions at once.")
    parsed = {}
    for row in body:
        image = Image.of(shared | row if isinstance(row, dict) else row)
        decision, label = row.get("decision", ""), row.get("label", "")
        if decision not in (*CHOICES, None) or (decision == RELABEL and not _is_text(label)):
            raise InputError("A decision is keep, remove, or relabel with a label.")
        parsed[image] = Decision(decision, label.strip() if decision == RELABEL else None)
    return parsed


def by_set(session: ReviewSession, images: Iterable[Image]) -> Iterator[tuple[OpenResult, str, str, dict[str, Image]]]:
    """Group images by set. Yields the result that holds each set, its part and name, and its images by id."""
    sets: dict[Image, dict[str, Image]] = {}
    for image in images:
        sets.setdefault(image._replace(id=""), {})[image.id] = image
    for (part, name, _, date, version), own in sets.items():
        result = session.holding(part, name, date, version)
        result.queries.sets_of(part, name)  # refuses an unknown set
        yield result, part, name, own


def latest_decisions(session: ReviewSession, images: Iterable[Image]) -> dict[Image, tuple[Decision, datetime | None]]:
    """Return each image's decision, and when it was made or withdrawn."""
    found: dict[Image, tuple[Decision, datetime | None]] = {}
    for result, part, name, own in by_set(session, images):
        found |= dict.fromkeys(own.values(), (Decision(), None))
        for id_, row in result.latest_decisions(part, name, list(own)).items():
            found[own[id_]] = Decision(row["decision"], row["label"]), row["time"]
    return found


def described(session: ReviewSession, images: Iterable[Image]) -> list[Row]:
    """Return each image with its present decision, as the page takes them."""
    return [
        row | own[row["id"]]._asdict()
        for result, part, name, own in by_set(session, images)
        for row in result.described(part, [{"set": name, "id": id_} for id_ in own])
    ]


def store(session: ReviewSession, decisions: Mapping[Image, Decision]) -> datetime:
    """Store decisions in one file, so that all are saved or none. Returns the time that they were given."""
    current, logs = session.result(), []
    time = current.next_time()
    for result, part, name, own in by_set(session, decisions):
        unproven = [(name, id_) for id_ in own if not result.thumbnails.has_served(part, name, id_)]
        if unproven and len(result.queries.among(Filter(part, name), unproven)) < len(unproven):
            raise UnknownImageError(f"The set {name} has no such image.")
        rows = [{"id": id_, "time": time} | decisions[image]._asdict() for id_, image in own.items()]
        known = result.known_fingerprints(part, name, list(own))
        logs.append(DecisionLog.of(result.folder.results[part][name].images, rows, known))
    FolderWriter.add_decisions(current.folder, DecisionLog.joined(logs))
    return time


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and value.encode(errors="replace").decode() == value
