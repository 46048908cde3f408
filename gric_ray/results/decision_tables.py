"""Reads decisions from a table that someone typed, or that went through a spreadsheet, and finds their images."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.columns import id_strings
from gric_ray.data.sources.file_ranges import every_file
from gric_ray.errors import InputError, first_line
from gric_ray.io import tables, text
from gric_ray.io.row_writer import unguarded
from gric_ray.results.decisions import CHOICES, RELABEL, DecisionLog
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.results.images import ImageSet
from gric_ray.settings import possible_days

SET_DATE = "set_date"  # the column in which an export gives a dated set's day
BOX_KEY: dict[str, tuple[str, ...]] = {"box_key": ("boxkey", "box_key")}

_COLUMNS: dict[str, tuple[str, ...]] = {name: (name,) for name in ("id", "decision", "set", "path")}
_COLUMNS |= {"label": ("newlabel", "new_label", "label"), "date": ("setdate", SET_DATE)}
_MAX_NAMED = 10

Row = dict[str, str]


class Candidates(NamedTuple):
    """A set that a table may speak of. `labels` yields its images' `id` and `label`."""

    images: ImageSet
    labels: Callable[[], Iterable[pa.Table]]

    @classmethod
    def of(cls, result: ResultSet) -> "Candidates":
        return cls(result.images, partial(result.tables, ["id", "label"]))


def archived_candidates(folder: ResultFolder) -> list[list[Candidates]]:
    """Return the sets of each history entry, newest first, since a table may have been exported before it was made."""
    return [[Candidates.of(result) for result in entry.result_sets] for entry in folder.history()]


class _Image(NamedTuple):
    images: ImageSet
    id: str


@dataclass(frozen=True)
class DecisionTable:
    """The rows of a user's table that have a decision."""

    url: str
    rows: list[Row]

    @classmethod
    def read(cls, url: str) -> "DecisionTable":
        """Read a CSV or Parquet file, or a folder of Parquet files."""
        if is_about_boxes(url):
            raise InputError(f"{url} holds decisions on boxes, which only export takes")
        rows = [
            row | {"decision": row["decision"].lower()} for row in table_rows(url, _COLUMNS) if _is_decided(row, url)
        ]
        if not rows:
            raise InputError(f"{url} holds no decisions")
        return cls(url, rows)

    def match(self, tiers: Sequence[Sequence[Candidates]], time: datetime) -> tuple[DecisionLog, str | None]:
        """Find each row's image. Returns the decisions as made at `time`, and a note on the rows that match nothing.

        A later tier of sets is searched only for the rows that no earlier one has, at the path that the row gives.
        """
        dates = {candidates.images.date for tier in tiers for candidates in tier}
        rows = [row | {"date": self._day(row, dates)} for row in self.rows]
        found, by_id_only, labels = dict[int, list[_Image]](), dict[int, list[_Image]](), set[str]()
        for tier in tiers:
            if waiting := {number: row for number, row in enumerate(rows) if number not in found}:
                for number, some in _with_same_id(waiting, tier, labels):
                    certain, possible = _narrow(rows[number], some)
                    if certain:
                        found[number] = certain
                    elif possible:
                        by_id_only.setdefault(number, possible)
        found = by_id_only | found
        spelled, by_set = {loose_label(label): label for label in labels}, dict[int, tuple[ImageSet, dict]]()
        for number in sorted(found):
            row, (images, id_) = rows[number], self._only(rows[number], found[number])
            label = known_label(row.get("label", ""), labels, spelled) if row["decision"] == RELABEL else None
            decision = {"id": id_, "decision": row["decision"], "label": label, "time": time}
            by_set.setdefault(id(images), (images, {}))[1][id_] = decision
        log = DecisionLog.joined(DecisionLog.of(images, list(own.values())) for images, own in by_set.values())
        return log, self._note([row for number, row in enumerate(rows) if number not in found], has_any=bool(found))

    def _day(self, row: Row, known: set[str | None]) -> str:
        """Read a row's date. A spreadsheet may have respelled it, so the folder's own dates settle day and month."""
        if not row.get("date"):
            return ""
        days = possible_days(row["date"])
        if len(days := days & known or days) != 1:
            problem = f"could be {' or '.join(sorted(days))}" if days else "is no date"
            raise InputError(f"{self.url}: the {SET_DATE} {row['date']!r} {problem}; write it as YYYY-MM-DD")
        return days.pop()

    def _only(self, row: Row, some: list[_Image]) -> _Image:
        some = [image for image in some if image.id == row["id"]] or some
        distinct = {_identity(image): image for image in reversed(some)}
        if len(distinct) > 1:
            choices = " or ".join(sorted(f"{image.id} in {image.images.name}" for image in distinct.values())[:2])
            raise InputError(f"{self.url}: the id {row['id']!r} could be {choices}; give it whole, with a set column")
        return some[0]

    def _note(self, lost: list[Row], *, has_any: bool) -> str | None:
        names = ", ".join(repr(row["id"] + f" in {row.get('set')}" * bool(row.get("set"))) for row in lost[:_MAX_NAMED])
        names += f" and {len(lost) - _MAX_NAMED:,} more" * (len(lost) > _MAX_NAMED)
        if not has_any:
            raise InputError(f"no id in {self.url} matches an image: {names}")
        return f"Some ids in {self.url} match no image: {names}." if lost else None


def is_about_boxes(url: str) -> bool:
    """Tell whether a table's decisions are on boxes, as those in the list of `export --boxes` are."""
    return "box_key" in next(table_rows(url, _COLUMNS | BOX_KEY), {})


def table_rows(url: str, wanted: Mapping[str, tuple[str, ...]]) -> Iterator[Row]:
    """Read a table's rows as text. `wanted` has the headings that each key may have."""
    if parquet := [file.url for file in every_file(url) if file.url.lower().endswith(".parquet")]:
        try:
            table = pa.concat_tables(map(tables.read_table, parquet), promote_options="default")
        except tables.DAMAGE_ERRORS as error:
            raise InputError(f"cannot read {url}: {first_line(error)}") from error
        table = table.sort_by("time") if {"time", "source"} <= set(table.column_names) else table
        own = {key: tables.column_named(table.schema, *names) for key, names in wanted.items()}
        columns = {key: id_strings(table[name]) for key, name in own.items() if name}
        rows: Iterable[Row] = (
            {key: (cells[at] or "").strip() for key, cells in columns.items()} for at in range(len(table))
        )
    elif (listed := text.table(text.Text.at(url), wanted, required="decision")) is not None:
        rows = listed
    else:
        rows = [{}]
    for row in rows:
        if not {"id", "decision"} <= row.keys():
            raise InputError(f"{url} needs the columns id and decision")
        yield row


def _is_decided(row: Row, url: str) -> bool:
    """Whether a row has a decision. Raises InputError if it cannot be carried out."""
    decision = row["decision"].lower()
    if decision and decision not in CHOICES:
        raise InputError(
            f"{url}: the decision on {row['id']!r} is {row['decision']!r}, not one of {', '.join(CHOICES)}"
        )
    if decision and (not row["id"] or (decision == RELABEL and not row.get("label"))):
        raise InputError(f"{url}: a row says {decision} {row['id']!r}, and has no {'label' if row['id'] else 'id'}")
    return bool(decision)


def _with_same_id(
    rows: dict[int, Row], tier: Sequence[Candidates], labels: set[str]
) -> Iterator[tuple[int, list[_Image]]]:
    """Yield each row's number with the images that may have its id. Adds the tier's labels to `labels`."""
    wanted, images_by_id = loose_ids(pa.array([row["id"] for row in rows.values()], pa.string())), defaultdict(list)
    for images, read_labels in tier:
        for table in read_labels():
            labels.update(pc.unique(table["label"].drop_null()).to_pylist())
            ids = table["id"].filter(pc.is_in(loose_ids(table["id"]), wanted))
            for loose, id_ in zip(loose_ids(ids).to_pylist(), ids.to_pylist(), strict=True):
                images_by_id[loose].append(_Image(images, id_))
    return ((number, images_by_id[loose]) for number, loose in zip(rows, wanted.to_pylist(), strict=True))


def _narrow(row: Row, some: list[_Image]) -> tuple[list[_Image], list[_Image]]:
    """Return the images that agree with all that a row says, and those that agree with all but its path."""
    some = [image for image in some if row["date"] in ("", image.images.date)]
    named = [image for image in some if (row.get("set") or image.images.name).lower() == image.images.name.lower()]
    path = row.get("path")

    def is_at_path(image: _Image) -> bool:
        return image.images.follow(path or "") == image.images.path_of(image.id)

    agreeing = [image for image in named if not (path and image.images.has_own_files) or is_at_path(image)]
    return agreeing or [image for image in some if path and is_at_path(image)], named


def _identity(image: _Image) -> tuple[str | None, ...]:
    """Equal for one file that is in several sets."""
    images = image.images
    return (images.date, images.path_of(image.id)) if images.has_own_files else (images.date, images.version, image.id)


def loose_ids(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Undo what a trip through a spreadsheet does: it drops a number's leading zeros, and keeps our apostrophe."""
    return pc.replace_substring_regex(pc.replace_substring(ids, "\\", "/"), r"^'|^0+([0-9]+)$", r"\1")


def loose_label(label: str) -> str:
    return label.lower().lstrip("0")


def known_label(typed: str, labels: set[str], spelled: dict[str, str]) -> str:
    """Return a typed label as the data spells it, if the data has it."""
    label = typed if typed in labels else unguarded(typed)
    return label if label in labels else spelled.get(loose_label(label), label)
