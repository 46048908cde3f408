"""Lists of the flagged or the kept images, and copies of the kept ones. Decisions overrule flags."""

import itertools
import os
from collections.abc import Iterator, Sequence

import pyarrow as pa

from gric_ray.io.row_writer import write_list
from gric_ray.io.sorting import external_sort
from gric_ray.results.export.copying import copy_images
from gric_ray.results.export.selection import Selection

Path = str | os.PathLike[str]


def export(
    folder: Path,
    *,
    sets: Sequence[str] | None = None,
    kept: bool = False,
    kinds: Sequence[str] | None = None,
    false_alarm_rate: float | None = None,
    false_discovery_rate: float | None = None,
    decisions: Path | None = None,
    to: Path | None = None,
    copy_to: Path | None = None,
) -> pa.Table:
    """The flagged images, or the `kept` ones, worst first. Images that failed are in neither list.

    `path` is the image's file, or its id where it has no file of its own. By default `sets` are all but the
    trusted ones. `kinds` are those of an audit's findings that count. `decisions` is a table that adds to the folder's
    own. `to` also writes the list, as .parquet, .csv or one path a line. `copy_to` copies the kept images into class
    folders.
    """
    kept = kept or copy_to is not None
    selection = Selection.of(folder, sets, kept, kinds, false_alarm_rate, false_discovery_rate, decisions)
    if copy_to is not None:
        copy_images(selection, copy_to)
    table = pa.concat_tables(pieces_of(selection))
    if to is not None:
        write_list([table], to)
    return table


def export_pieces(
    folder: Path,
    *,
    sets: Sequence[str] | None = None,
    kept: bool = False,
    kinds: Sequence[str] | None = None,
    false_alarm_rate: float | None = None,
    false_discovery_rate: float | None = None,
    decisions: Path | None = None,
) -> Iterator[pa.Table]:
    """The rows of `export` a table at a time, for a list that is too long to hold. The first table is empty."""
    return pieces_of(Selection.of(folder, sets, kept, kinds, false_alarm_rate, false_discovery_rate, decisions))


def pieces_of(selection: Selection) -> Iterator[pa.Table]:
    chosen = (table for name in selection.records for table in selection.rows(name))
    order = [(selection.score, "descending"), ("id", "ascending"), ("set", "ascending")]
    return itertools.chain([selection.schema.empty_table()], external_sort(chosen, order))
