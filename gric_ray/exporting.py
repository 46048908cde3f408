"""Lists of the flagged or the kept images, at any false-alarm rate, from the stored p-values."""

import csv
import io
import logging
import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.errors import InputError
from gric_ray.fitting.calibration import shortfall
from gric_ray.settings import Settings
from gric_ray.sources import LooseFiles
from gric_ray.sources.base import printable
from gric_ray.storage import files, tables
from gric_ray.storage.finished import listed
from gric_ray.storage.output import TRUSTED, Output

log = logging.getLogger(__name__)

_COLUMNS = ["id", "label", "predicted_label", "ood_score", "p_value"]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def export(
    folder: str | os.PathLike[str],
    *,
    sets: Sequence[str] | None = None,
    kept: bool = False,
    false_alarm_rate: float | None = None,
    to: str | os.PathLike[str] | None = None,
) -> pa.Table:
    """The flagged images, or the `kept` ones, most outlying first. Images that failed are in neither list.

    `path` is the image's file, or its id where it has no file of its own. By default `sets` are all but the
    trusted ones. `to` also writes the list, as .parquet, .csv or one path a line.
    """
    output = Output.at(folder)
    run = output.run()
    scored = {name: record for name, record in run["sets"].items() if "scored" in record}
    names = list(sets or [name for name in scored if name not in TRUSTED] or scored)
    if not scored or set(names) - scored.keys():
        raise InputError(f"choose among the scored sets of {output.root}: {', '.join(scored) or 'it has none'}")
    rate = Settings(false_alarm_rate=false_alarm_rate).false_alarm_rate or run["detector"]["false_alarm_rate"]
    if message := shortfall(run["detector"]["calibration_images"], rate):
        log.warning(message)

    chosen = pc.field("p_value") > rate if kept else pc.field("p_value") <= rate
    table = pa.concat_tables(_of_set(output, name, scored[name], chosen) for name in dict.fromkeys(names))
    table = table.sort_by([("ood_score", "descending"), ("id", "ascending")])
    for name in names:
        if failed := scored[name]["failed"]:
            log.warning("%s images of the set %s failed, and are in neither list.", f"{failed:,}", name)
    if to is not None:
        url = files.locate(to)
        if url.lower().endswith(".parquet"):
            tables.write_table(url, table)
        else:
            files.write(url, _as_csv(table) if url.lower().endswith(".csv") else as_lines(table))
    return table


def _of_set(output: Output, name: str, record: dict[str, Any], chosen: pc.Expression) -> pa.Table:
    table = pa.concat_tables(part.filter(chosen) for part in output.scores(name, _COLUMNS))
    paths = table["id"]
    if record["kind"] == LooseFiles.name:
        listing = pa.concat_tables(listed(output, name, table["id"].combine_chunks()))
        urls = listing["url"].take(pc.index_in(table["id"], listing["id"])).to_pylist()
        paths = pa.array([printable(os.fsdecode(url)) for url in urls], pa.string())
    return table.add_column(0, "set", pa.array([name] * len(table), pa.string())).add_column(0, "path", paths)


def as_lines(table: pa.Table) -> bytes:
    paths = table["path"].to_pylist()
    # A script that deletes what is listed would take the two halves of such a name for two files.
    if broken := next((path for path in paths if "\n" in path or "\r" in path), None):
        raise InputError(f"{broken!r} has a line break in its name; export to a .csv or .parquet file")
    return "".join(f"{path}\n" for path in paths).encode()


def _as_csv(table: pa.Table) -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(table.column_names)
    for row in zip(*(column.to_pylist() for column in table.columns), strict=True):
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in row
        )
    return text.getvalue().encode("utf-8-sig")
