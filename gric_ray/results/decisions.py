"""What people decided about images. Files are only ever added, and an image's latest row stands."""

import logging
import uuid
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.io import tables
from gric_ray.results.folder import Output, Record

log = logging.getLogger(__name__)

KEEP, REMOVE, RELABEL = CHOICES = ("keep", "remove", "relabel")
# A null decision withdraws the one before. `source` and `date` are the set's, whose name may later be given to another.
DECISIONS = pa.schema(
    dict.fromkeys(["set", "id", "decision", "label"], pa.string())
    | {"time": pa.timestamp("us", "UTC"), "source": pa.string(), "date": pa.string()}
)


def add(output: Output, rows: pa.Table) -> None:
    tables.write_table(tables.part_url(output.decisions, [uuid.uuid4()]), rows.select(DECISIONS.names).cast(DECISIONS))


def standing(pieces: Iterable[pa.Table]) -> pa.Table:
    """Oldest first."""
    rows = pa.concat_tables([DECISIONS.empty_table(), *pieces]).sort_by("time")
    numbered = rows.append_column("row", pa.array(np.arange(len(rows))))
    latest = rows.take(np.sort(numbered.group_by(["set", "id"]).aggregate([("row", "max")])["row_max"].to_numpy()))
    return latest.filter(pc.is_valid(latest["decision"]))


def about(rows: pa.Table, sets: Mapping[str, Record]) -> pa.Table:
    """The rows that speak of these sets as they are now."""
    marks = pa.array(
        [f"{name}\n{record['source']}\n{record.get('date') or ''}" for name, record in sets.items()], pa.string()
    )
    own = pc.binary_join_element_wise(rows["set"], rows["source"], rows["date"].fill_null(""), "\n")
    return rows.filter(pc.is_in(own, marks))


def standing_in(output: Output, sets: Mapping[str, Record]) -> pa.Table:
    every = standing(tables.read_parts(output.decisions))
    rows = about(every, sets)
    if others := sum(name in sets for name in every["set"].to_pylist()) - len(rows):
        log.warning(
            "%s decisions were made when their set had another source or date, and are not used; "
            "--decisions %s uses them all the same.",
            f"{others:,}",
            output.decisions,
        )
    return rows


def edits_of(rows: pa.Table, name: str) -> dict[str, str | None]:
    """For one set, as `EmbeddingFiles` takes them."""
    own = rows.filter(pc.equal(rows["set"], name)).select(["id", "decision", "label"]).to_pylist()
    return {row["id"]: {KEEP: "", REMOVE: None, RELABEL: row["label"]}[row["decision"]] for row in own}
