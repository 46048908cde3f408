"""The centres of each dated set's groups of flagged images, by which a later day knows a kind that is new."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.rows import Array, l2_normalise
from gric_ray.io import files, tables
from gric_ray.results.folder import Output

SAME_KIND = 0.6  # cosine, about the trusted mean

_SCHEMA = pa.schema({"set": pa.string(), "date": pa.string(), "centre": pa.binary()})  # float16


def remember_kinds(output: Output, name: str, date: str, centres: Array, mean: Array) -> Array:
    """Returns which of them no earlier day had. On the first day, none is new."""
    url = tables.part_url(f"{output.root}/kinds", [])
    known = (
        tables.read_table(url)
        if files.sizes(f"{output.root}/kinds").get(url.rpartition("/")[2])
        else _SCHEMA.empty_table()
    )
    known = known.filter(pc.or_(pc.not_equal(known["set"], name), pc.not_equal(known["date"], date)))
    # A day with no flags leaves a row too, so that it counts as an earlier day.
    rows = [{"set": name, "date": date, "centre": c.astype("<f2").tobytes()} for c in centres] or [
        {"set": name, "date": date}
    ]
    tables.write_table(url, pa.concat_tables([known, pa.Table.from_pylist(rows, _SCHEMA)]))
    earlier = known["centre"].filter(pc.less(known["date"], date)).to_pylist()
    seen = np.frombuffer(b"".join(c for c in earlier if c and len(c) == 2 * len(mean)), "<f2").reshape(-1, len(mean))
    cosines = l2_normalise(centres.reshape(-1, len(mean)) - mean) @ l2_normalise(seen - mean).T
    return np.asarray((cosines.max(axis=1, initial=-1) < SAME_KIND) & bool(earlier))
