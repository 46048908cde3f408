"""Decisions from a table that someone typed, or that went through a spreadsheet."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.columns import id_strings
from gric_ray.data.sources.file_ranges import every_file
from gric_ray.errors import InputError, first_line
from gric_ray.io import tables, text
from gric_ray.results.decisions import CHOICES, DECISIONS, RELABEL, standing

_COLUMNS = {"id": ("id",), "decision": ("decision",), "set": ("set",), "label": ("newlabel", "label")}
_NAMED = 10

Row = dict[str, str]


def read_decisions(url: str) -> list[Row]:
    """A CSV or Parquet file, or a folder of Parquet files. Rows with no decision are passed over."""
    rows = []
    for row in _rows(url):
        if decision := row["decision"].lower():
            if decision not in CHOICES:
                raise InputError(
                    f"{url}: the decision on {row['id']!r} is {row['decision']!r}, not one of {', '.join(CHOICES)}"
                )
            if not row["id"] or (decision == RELABEL and not row.get("label")):
                raise InputError(
                    f"{url}: a row says {decision} {row['id']!r}, and has no {'label' if row['id'] else 'id'}"
                )
            rows.append(row | {"decision": decision})
    if not rows:
        raise InputError(f"{url} holds no decisions")
    return rows


def _rows(url: str) -> Iterator[Row]:
    found = every_file(url)
    if parquet := [file.url for file in found if file.url.lower().endswith(".parquet")]:
        try:
            table = pa.concat_tables(map(tables.read_table, parquet), promote_options="default")
        except tables.DAMAGE_ERRORS as error:
            raise InputError(f"cannot read {url}: {first_line(error)}") from error
        table = standing([table]) if table.schema == DECISIONS else table
        own = {key: tables.column_named(table.schema, *names) for key, names in _COLUMNS.items()}
        columns = {key: id_strings(table[name]) for key, name in own.items() if name}
        rows: Iterable[Row] = (
            {key: (cells[at] or "").strip() for key, cells in columns.items()} for at in range(len(table))
        )
    elif (listed := text.table(text.Text.at(url), _COLUMNS, required="decision")) is not None:
        rows = listed
    else:
        rows = [{}]
    for row in rows:
        if not {"id", "decision"} <= row.keys():
            raise InputError(f"{url} needs the columns id and decision")
        yield row


def matched(rows: list[Row], images: Iterable[tuple[str, pa.Table]], url: str) -> tuple[pa.Table, str | None]:
    """The decisions as stored ones are, and a note on those that match nothing. `images` have `id` and `label`."""
    loose = _loosely(pa.array([row["id"] for row in rows], pa.string()))
    candidates, labels = defaultdict[str, set[tuple[str, str]]](set), set[str]()
    for name, table in images:
        labels.update(pc.unique(table["label"].drop_null()).to_pylist())
        ids = table["id"].filter(pc.is_in(_loosely(table["id"]), loose))
        for key, id_ in zip(_loosely(ids).to_pylist(), ids.to_pylist(), strict=True):
            candidates[key].add((name, id_))
    spelled = {label.lower().lstrip("0"): label for label in labels}
    found, lost = dict[tuple[str, str], Row](), []
    for row, key in zip(rows, loose.to_pylist(), strict=True):
        some = sorted(image for image in candidates[key] if (row.get("set") or image[0]).lower() == image[0].lower())
        some = [image for image in some if image[1] == row["id"]] or some
        if len(some) > 1:
            choices = " or ".join(f"{id_} in {name}" for name, id_ in some[:2])
            raise InputError(f"{url}: the id {row['id']!r} could be {choices}; give it whole, with a set column")
        if not some:
            lost.append(row["id"] + f" in {row.get('set')}" * bool(row.get("set")))
            continue
        label = row.get("label", "")
        label = label if label in labels else spelled.get(label.lower().lstrip("0"), label)
        found[some[0]] = row | {"set": some[0][0], "id": some[0][1], "label": label}
    names = ", ".join(map(repr, lost[:_NAMED])) + f" and {len(lost) - _NAMED:,} more" * (len(lost) > _NAMED)
    if not found:
        raise InputError(f"no id in {url} matches an image: {names}")
    note = f"{len(lost):,} ids in {url} match no image: {names}." if lost else None
    return pa.Table.from_pylist(list(found.values()), DECISIONS), note


def _loosely(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """A spreadsheet drops the zeros in front of a number, and `export` guards a formula with an apostrophe."""
    return pc.replace_substring_regex(pc.replace_substring(ids, "\\", "/"), r"^'|^0+([0-9]+)$", r"\1")
