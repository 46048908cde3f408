"""Lists of the flagged or the kept images, at any false-alarm rate, from the stored p-values."""

import csv
import functools
import io
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gric_ray import files
from gric_ray.errors import InputError
from gric_ray.files.sorting import RUN_BYTES, gathered, in_order
from gric_ray.fitting.calibration import shortfall
from gric_ray.settings import Settings
from gric_ray.sources import file_lists
from gric_ray.sources.loose_files import LooseFiles, path_of
from gric_ray.storage.finished import root_of
from gric_ray.storage.output import TRUSTED, Output, Record, scored
from gric_ray.verdicts.discoveries import Rule, Tally

log = logging.getLogger(__name__)

_SCHEMA = pa.schema(
    dict.fromkeys(["path", "set", "id", "label", "predicted_label"], pa.string())
    | dict.fromkeys(["ood_score", "p_value"], pa.float64())
)
_ROWS_AT_ONCE = 4096
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def export(
    folder: str | os.PathLike[str],
    *,
    sets: Sequence[str] | None = None,
    kept: bool = False,
    false_alarm_rate: float | None = None,
    false_discovery_rate: float | None = None,
    to: str | os.PathLike[str] | None = None,
) -> pa.Table:
    """The flagged images, or the `kept` ones, most outlying first. Images that failed are in neither list.

    `path` is the image's file, or its id where it has no file of its own. By default `sets` are all but the
    trusted ones. `to` also writes the list, as .parquet, .csv or one path a line.
    """
    pieces = export_pieces(
        folder, sets=sets, kept=kept, false_alarm_rate=false_alarm_rate, false_discovery_rate=false_discovery_rate
    )
    table = pa.concat_tables([_SCHEMA.empty_table(), *pieces])
    if to is not None:
        write_list([table], to)
    return table


def export_pieces(
    folder: str | os.PathLike[str],
    *,
    sets: Sequence[str] | None = None,
    kept: bool = False,
    false_alarm_rate: float | None = None,
    false_discovery_rate: float | None = None,
) -> Iterator[pa.Table]:
    """The rows of `export` a table at a time, for a list that is too long to hold."""
    output = Output.at(folder)
    run = output.run()
    records = scored(run["sets"])
    names = list(dict.fromkeys(sets or [name for name in records if name not in TRUSTED] or records))
    if not records or set(names) - records.keys():
        raise InputError(f"choose among the scored sets of {output.root}: {', '.join(records) or 'it has none'}")
    asked = Settings(false_alarm_rate=false_alarm_rate, false_discovery_rate=false_discovery_rate)
    rate = asked.false_alarm_rate or run["detector"]["false_alarm_rate"]

    def cut(name: str) -> float:
        stored = None if asked.false_alarm_rate else records[name].get("false_discovery_rate")
        if (share := asked.false_discovery_rate or stored) is None:
            return float(rate)
        tallies = (Tally.of(part["p_value"].to_numpy()) for part in output.scores(name, ["p_value"]))
        return Rule(rate, share).cut(functools.reduce(Tally.merge, tallies))

    if message := shortfall(run["detector"]["calibration_images"], rate):
        log.warning(message)
    for name in names:
        if failed := records[name]["failed"]:
            log.warning("%s images of the set %s failed, and are in neither list.", f"{failed:,}", name)

    chosen = (table for name in names for table in _of_set(output, name, records[name], cut(name), kept))
    return in_order(chosen, [("ood_score", "descending"), ("id", "ascending"), ("set", "ascending")])


def _of_set(output: Output, name: str, record: Record, rate: float, kept: bool) -> Iterator[pa.Table]:
    has_files, listed = record["kind"] == LooseFiles.name, record["source"].lower().endswith(file_lists.SUFFIXES)
    root = root_of(output, name, record) if has_files else ""
    for part in output.scores(name, _SCHEMA.names[2:]):
        table = part.filter((pc.greater if kept else pc.less_equal)(part["p_value"], rate))
        paths = [path_of(root, id_, listed=listed) for id_ in table["id"].to_pylist()] if has_files else table["id"]
        yield pa.table([paths, pa.repeat(name, len(table)), *table.columns], schema=_SCHEMA)


def write_list(pieces: Iterable[pa.Table], to: str | os.PathLike[str]) -> int:
    """Returns the number of rows."""
    url, rows = files.locate(to), 0
    with files.writing(url) as file, ExitStack() as stack:
        write: Callable[[pa.Table], object] = partial(write_lines, file)
        if url.lower().endswith(".parquet"):
            write = stack.enter_context(pq.ParquetWriter(file, _SCHEMA, write_page_checksum=True)).write_table
        elif url.lower().endswith(".csv"):
            file.write(",".join(_SCHEMA.names).encode("utf-8-sig") + b"\r\n")
            write = partial(_write_csv, file)
        for table in gathered(pieces, RUN_BYTES):
            write(table)
            rows += len(table)
    return rows


def write_lines(file: BinaryIO, table: pa.Table) -> None:
    # A script that deletes what is listed would take the two halves of such a name for two files.
    if len(broken := table["path"].filter(pc.match_substring_regex(table["path"], "[\n\r]"))):
        raise InputError(f"{broken[0].as_py()!r} has a line break in its name; export to a .csv or .parquet file")
    for batch in table.to_batches(_ROWS_AT_ONCE):
        file.write("".join(f"{path}\n" for path in batch["path"].to_pylist()).encode())


def _write_csv(file: BinaryIO, table: pa.Table) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    for batch in table.to_batches(_ROWS_AT_ONCE):
        text = io.StringIO()
        csv.writer(text).writerows(
            [f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in row]
            for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)
        )
        file.write(text.getvalue().encode())
