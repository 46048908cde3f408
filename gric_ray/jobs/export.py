"""`gric-ray export`: lists of the flagged or the kept images, and copies of the kept ones. Decisions overrule flags."""

import itertools
import os
from collections.abc import Iterator, Sequence

import pyarrow as pa

from gric_ray.auditing.boxes.findings import FAULTS
from gric_ray.auditing.findings import KINDS
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.io.parallel import serially
from gric_ray.io.row_writer import write_list
from gric_ray.io.sorting import external_sort
from gric_ray.jobs.catch_up import catch_up
from gric_ray.results.export.box_list import suspect_boxes
from gric_ray.results.export.copying import FORMATS, copy_images
from gric_ray.results.export.selection import Selection
from gric_ray.results.lists import unchanged_rows
from gric_ray.results.overwrite_guard import require_harmless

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
    format: str | None = None,
    boxes: bool = False,
) -> pa.Table:
    """Return the flagged images, or the `kept` ones, worst first. Images that failed are in neither list.

    `path` is the image's file, or its id where it has no file of its own. By default `sets` are all but the
    trusted ones. `kinds` are those of an audit's findings that count. `decisions` is a table that adds to the folder's
    own. `to` also writes the list, as .parquet, .csv or one path a line. `copy_to` copies the kept images, in the
    `format` folders (the default), same, yolo, coco, voc, webdataset or parquet.

    With `boxes`, or a box fault among `kinds`, the list has the undecided suspect boxes in the place of images.
    """
    require_format(format, copy_to)
    kept = kept or copy_to is not None
    kinds, faults = box_faults(kinds, boxes=boxes, kept=kept)
    catch_up(folder)
    selection = Selection.of(folder, sets, kept, kinds, false_alarm_rate, false_discovery_rate, decisions)
    if to is not None:
        require_harmless(to, selection.folder, decisions)
    if copy_to is not None:
        copy_dataset(selection, copy_to, format)
    table = pa.concat_tables(sorted_rows(selection) if faults is None else suspect_boxes(selection, faults))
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
    """Yield the rows of `export` a table at a time, for a list that is too long to hold. The first table is empty."""
    catch_up(folder)
    return sorted_rows(Selection.of(folder, sets, kept, kinds, false_alarm_rate, false_discovery_rate, decisions))


def copy_dataset(selection: Selection, to: Path, format: str | None = None) -> int:
    """Copy the selected images into the new folder `to`, and return how many there are. A large copy runs on Ray.

    The copy has a part for each split if the selection has splits, and otherwise for each set if there are several.
    """
    # Only a copy needs Ray, whose import would slow down every list.
    from gric_ray.engine.cluster import resources, session, tasks

    require_format(format, to)
    root, format = files.normalise_path(to), format or "folders"
    parallel_map = tasks.parallel_map_for(sum(result.record.listed for result in selection.sets))
    if parallel_map is serially:
        return copy_images(selection, root, format, serially)
    with session.session(None):
        return copy_images(selection, root, format, parallel_map, resources.require_shared)


def box_faults(kinds: Sequence[str] | None, *, boxes: bool, kept: bool) -> tuple[Sequence[str] | None, set[str] | None]:
    """Return the kinds to select images by, and the faults to list boxes by, which are None for a list of images."""
    asked = {kinds} if isinstance(kinds, str) else set(kinds or ())
    if not (boxes or asked & (FAULTS.keys() - KINDS.keys())):
        return kinds, None
    if kept:
        raise InputError(
            "a list of suspect boxes goes without --kept and --copy-to; a copy follows the decisions on them"
        )
    if unknown := asked - FAULTS.keys():
        raise InputError(f"{min(unknown)!r} is no fault of a box; choose from {', '.join(FAULTS)}")
    return ["stray"], asked  # any kind makes a selection choose the audit


def require_format(format: str | None, copy_to: Path | None) -> None:
    """Refuse an unknown format, or one that is given with nothing to copy."""
    if format is not None and copy_to is None:
        raise InputError("--format needs --copy-to; the format of a list follows from the name given to --to")
    if format is not None and format not in FORMATS:
        raise InputError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")


def sorted_rows(selection: Selection) -> Iterator[pa.Table]:
    """Yield an empty table with the columns, and then the selected rows, worst first."""
    chosen = (table for result in selection.sets for table in unchanged_rows(result, selection.rows(result)))
    order = [(selection.score, "descending"), ("id", "ascending"), ("set", "ascending")]
    return itertools.chain([selection.schema.empty_table()], external_sort(chosen, order))
