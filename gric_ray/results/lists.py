"""What the lists of `export`, `select`, `search` and `split` have in common."""

import logging
from collections.abc import Iterable, Iterator
from numbers import Integral

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.results.folder import ResultSet
from gric_ray.wording import counted

log = logging.getLogger(__name__)

IMAGE_COLUMNS = pa.schema(dict.fromkeys(["set", "id", "path", "label"], pa.string()))


def require_count(count: int) -> None:
    if not isinstance(count, Integral) or count < 1:
        raise InputError(f"--count must be a whole number from 1, not {count!r}")


def unchanged_rows(result: ResultSet, listed: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Leave out a set's images whose files were replaced, since a script would delete or train on what is there now.

    Only local files are checked: on a remote store that would take a request for each.
    """
    images, count, example = result.images, 0, None
    for table in listed:
        if images.listings and files.is_local(images.source.root):
            changed = images.changed_among(table["id"].filter(pc.equal(table["set"], result.name)).to_pylist())
            count, example = count + len(changed), example or min(changed, default=None)
            is_changed = pc.is_in(table["id"], pa.array(changed, pa.string()))
            table = table.filter(pc.invert(pc.and_(is_changed, pc.equal(table["set"], result.name))))
        yield table
    if count:
        log.warning(
            "The set %s is out of date: the list leaves out %s whose file has changed since, such as %s.",
            *(result.name, counted(count, "image"), example),
        )


def without_changed_files(listed: pa.Table, results: Iterable[ResultSet]) -> pa.Table:
    """Apply `unchanged_rows` to one table with images of several sets."""
    for result in results:
        (listed,) = unchanged_rows(result, [listed])
    return listed
