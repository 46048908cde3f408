"""`history`, `review` and `report`, which first bring a service's folder up to date with its journal."""

import logging
import os
from typing import TYPE_CHECKING

import pyarrow as pa

from gric_ray.data.sources.walk import file_info
from gric_ray.errors import GricRayError, InputError, first_line
from gric_ray.io import files
from gric_ray.results import daily
from gric_ray.results.layout import FolderLayout
from gric_ray.results.traffic.journal import waiting_files

if TYPE_CHECKING:
    from gric_ray.reviewing import Review

# What is slow to import is imported where it is called, so that `history` stays quick.

log = logging.getLogger(__name__)

Path = str | os.PathLike[str]


def history(folder: Path, *, to: Path | None = None) -> pa.Table:
    """Return the verdict on each checked set, in order of date. `to` also writes them, as .csv or .parquet."""
    _catch_up(folder)
    return daily.history(folder, to=to)


def review(folder: Path, *, port: int = 0) -> "Review":
    """Start serving the review page of a finished result, in the background."""
    from gric_ray.reviewing import Review

    _catch_up(folder)
    return Review(folder, port)


def report(folder: Path) -> str:
    """Write the report of a finished job again, without starting Ray. Returns its path."""
    from gric_ray import reporting

    _catch_up(folder)
    return reporting.report(folder)


def _catch_up(folder: Path) -> None:
    """Add what a running or a killed service has left in the journal. If that fails, the rest can still be read."""
    layout = FolderLayout(files.normalise_path(folder))
    if files.is_web(layout.root) or not files.sizes(layout.journal):
        return
    if waiting_files(layout):
        from gric_ray.jobs.traffic import publish

        try:
            publish(layout.root)
        except (GricRayError, OSError) as error:
            log.warning("The service's latest images are not shown: %s.", first_line(error))
    elif not file_info(layout.manifest):
        raise InputError(f"the service has logged no image in {layout.root} yet")
