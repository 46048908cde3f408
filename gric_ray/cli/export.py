"""Carries out `gric-ray export`, without holding the list in memory."""

import shutil
import sys
import tempfile
from argparse import Namespace
from functools import partial

from gric_ray.io.row_writer import write_lines, write_list
from gric_ray.jobs.catch_up import catch_up
from gric_ray.jobs.export import box_faults, copy_dataset, require_format, sorted_rows
from gric_ray.results.export.box_list import suspect_boxes
from gric_ray.results.export.selection import Selection
from gric_ray.results.overwrite_guard import require_harmless
from gric_ray.settings import Settings
from gric_ray.wording import counted


def run_export(arguments: Namespace, settings: Settings) -> None:
    require_format(arguments.format, arguments.copy_to or None)
    kept = arguments.kept or bool(arguments.copy_to)
    kinds, faults = box_faults(arguments.kinds, boxes=arguments.lists_boxes, kept=kept)
    catch_up(arguments.folder)
    selection = Selection.of(
        arguments.folder,
        arguments.sets,
        kept,
        kinds,
        settings.false_alarm_rate,
        settings.false_discovery_rate,
        settings.decisions,
    )
    if arguments.to:
        require_harmless(arguments.to, selection.folder, settings.decisions)
    if arguments.copy_to:
        copied = copy_dataset(selection, arguments.copy_to, arguments.format)
        print(f"{counted(copied, 'image')} copied to {arguments.copy_to}")
    rows, noun = (sorted_rows, "image") if faults is None else (partial(suspect_boxes, faults=faults), "suspect")
    if arguments.to:
        print(f"{counted(write_list(rows(selection), arguments.to), noun)} listed in {arguments.to}")
    if arguments.to or arguments.copy_to:
        return
    # Through a file, so that a list which is refused halfway is not half acted on.
    with tempfile.TemporaryFile() as file:
        for table in rows(selection):
            write_lines(file, table)
        file.seek(0)
        shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.flush()
