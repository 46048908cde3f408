"""The kept images of a selection with their splits, in a form that any worker of a copy can read."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.io import tables
from gric_ray.results.export.selection import SPLIT, LeftOut, Selection
from gric_ray.results.folder import ResultSet

MOVED_FROM = "moved_from"


def piece_key(set_name: str, ids: pa.ChunkedArray) -> list[object]:
    """Return what names the splits of the kept images of one file of results, in whatever order those come."""
    return [SPLIT, set_name, pc.min(ids).as_py()]


@dataclass(frozen=True)
class SplitSelection(Selection):
    """Adds the columns `split` and `moved_from`, which it looks up in the work folder while a split is running."""

    plain: Selection

    @classmethod
    def adding_to(cls, plain: Selection) -> Self:
        """Wrap a selection. A column of the user's that has one of the two names gives way."""
        kept = [field for field in plain.schema if field.name not in (SPLIT, MOVED_FROM)]
        schema = pa.schema([*kept, (SPLIT, pa.string()), (MOVED_FROM, pa.string())])
        values = {field.name: getattr(plain, field.name) for field in fields(plain)}
        return cls(**values | {"schema": schema}, plain=plain)

    def rows(self, result: ResultSet, left_out: LeftOut | None = None) -> Iterator[pa.Table]:
        for table in self.plain.rows(result, left_out):
            if not len(table):
                yield self.schema.empty_table()
                continue
            url = tables.part_url(self.folder.owner.layout.work, piece_key(result.name, table["id"]))
            splits = tables.read_table(url)
            splits = splits.take(pc.index_in(table["id"], splits["id"].combine_chunks()))
            columns = [(splits if name in (SPLIT, MOVED_FROM) else table)[name] for name in self.schema.names]
            yield pa.table(columns, schema=self.schema)
