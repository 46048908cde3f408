"""Remembers the centre of each day's groups of flagged images, to tell when a later day has a new kind of stray."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.rows import Array, l2_normalise
from gric_ray.io import tables
from gric_ray.results.writer import FolderWriter

SAME_KIND = 0.6  # the least cosine between two centres, measured from the trusted mean

_SCHEMA = pa.schema({"set": pa.string(), "date": pa.string(), "centre": pa.binary()})  # float16


def remember_kinds(writer: FolderWriter, name: str, date: str, centres: Array, mean: Array) -> Array:
    """Store one day's centres, and return which of them no earlier day had. On the first day, none is new."""
    known = pa.concat_tables([_SCHEMA.empty_table(), *tables.read_parts(writer.layout.stray_kinds)])
    known = known.filter(pc.or_(pc.not_equal(known["set"], name), pc.not_equal(known["date"], date)))
    # A day with no flags leaves a row too, so that it counts as an earlier day.
    stored = [centre.astype("<f2").tobytes() for centre in centres] or [None]
    rows = pa.Table.from_pylist([{"set": name, "date": date, "centre": centre} for centre in stored], _SCHEMA)
    writer.write_stray_kinds(pa.concat_tables([known, rows]))
    earlier = known["centre"].filter(pc.less(known["date"], date)).to_pylist()
    seen = np.frombuffer(b"".join(c for c in earlier if c and len(c) == 2 * len(mean)), "<f2").reshape(-1, len(mean))
    cosines = l2_normalise(centres.reshape(-1, len(mean)) - mean) @ l2_normalise(seen - mean).T
    return np.asarray((cosines.max(axis=1, initial=-1) < SAME_KIND) & bool(earlier))
