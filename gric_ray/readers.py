"""`history`, `review` and `report`, which first bring a service's folder up to date with its journal."""

import os
from typing import TYPE_CHECKING

import pyarrow as pa

from gric_ray.jobs.catch_up import catch_up
from gric_ray.results import daily

if TYPE_CHECKING:
    from gric_ray.reviewing import Review

# What is slow to import is imported where it is called, so that `history` stays quick.

Path = str | os.PathLike[str]


def history(folder: Path, *, to: Path | None = None) -> pa.Table:
    """Return the verdict on each checked set, in order of date. `to` also writes them, as .csv or .parquet."""
    catch_up(folder)
    return daily.history(folder, to=to)


def review(folder: Path, *, port: int = 0) -> "Review":
    """Start serving the review page of a finished result, in the background."""
    from gric_ray.reviewing import Review

    catch_up(folder)
    return Review(folder, port)


def report(folder: Path) -> str:
    """Write the report of a finished job again, without starting Ray. Returns its path."""
    from gric_ray import reporting

    catch_up(folder)
    return reporting.report(folder)
