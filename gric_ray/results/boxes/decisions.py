"""What people decided about boxes. Like a decision on an image, each belongs to a file, and the latest one stands.

A box is known by a key made from its class and place, so a decision outlives changes to the image's other boxes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gric_ray.auditing.boxes.findings import ADD, CHANGE, EDGES, REMOVE, corners_in
from gric_ray.data.boxes import Corners
from gric_ray.io import tables
from gric_ray.results.decisions import DECISIONS, KEEP, DecisionLog, located, read_rows
from gric_ray.results.folder import ResultFolder
from gric_ray.results.images import ImageSet

BOX_CHOICES = (KEEP, REMOVE, CHANGE, ADD)

_OWN_COLUMNS = pa.schema({"box_key": pa.string(), "among": pa.list_(pa.string())} | dict.fromkeys(EDGES, pa.float64()))
BOX_DECISIONS = pa.unify_schemas([DECISIONS, _OWN_COLUMNS])


class BoxDecision(NamedTuple):
    """A decision on one box. `change` gives a new label, new corners or both. A proposed box is added or removed."""

    box_key: str
    decision: str | None  # None withdraws the one before
    label: str | None = None
    corners: Corners | None = None
    among: Sequence[str] = ()  # the keys of the boxes that the image had then


Standing = dict[str, dict[str, BoxDecision]]  # by image id and then by box key, oldest first


@dataclass(frozen=True)
class BoxDecisionLog:
    """Rows of `BOX_DECISIONS`, each with the `root` that its source has now."""

    rows: pa.Table

    @classmethod
    def read(cls, folder: ResultFolder, urls: Sequence[str] | None = None) -> "BoxDecisionLog":
        """Read all the folder's decisions on boxes, or those in some of its files."""
        urls = list(tables.parts(folder.owner.layout.box_decisions)) if urls is None else urls
        return cls(located(read_rows(urls, BOX_DECISIONS), folder).rows)

    @classmethod
    def of(cls, images: ImageSet, decisions: Sequence[tuple[str, BoxDecision]], time: datetime) -> "BoxDecisionLog":
        """Tie decisions, each with its image's id, to the files that `images` has under those ids."""
        shared = [{"id": id_, "decision": one.decision, "label": one.label, "time": time} for id_, one in decisions]
        own = [one._asdict() | dict(zip(EDGES, one.corners or (), strict=False)) for _, one in decisions]
        rows, more = DecisionLog.of(images, shared).rows, pa.Table.from_pylist(own, _OWN_COLUMNS)
        return cls(pa.table(rows.columns + more.columns, rows.column_names + more.column_names))

    @classmethod
    def joined(cls, logs: Iterable["BoxDecisionLog"]) -> "BoxDecisionLog":
        return cls(pa.concat_tables((log.rows for log in logs), promote_options="default").combine_chunks())

    @property
    def next_time(self) -> datetime:
        return DecisionLog(self.rows).next_time

    def about(self, images: ImageSet, earlier: Mapping[str, Mapping[str, BoxDecision]] | None = None) -> Standing:
        """Return the decisions that stand on this set's boxes. They overrule the `earlier` ones."""
        # Each row's number takes the place of its label, to find the row again among those that match a file.
        numbers = pa.array(np.arange(len(self.rows))).cast(pa.string())
        numbered = self.rows.set_column(self.rows.column_names.index("label"), "label", numbers)
        matched = DecisionLog(numbered).about(images).rows.sort_by("time")
        standing = {id_: dict(some) for id_, some in (earlier or {}).items()}
        rows = self.rows.select(["decision", "label", *_OWN_COLUMNS.names]).take(matched["label"].cast(pa.int64()))
        for id_, row in zip(matched["id"].to_pylist(), rows.to_pylist(), strict=True):
            own = standing.setdefault(id_, {})
            own.pop(key := row["box_key"], None)
            if row["decision"]:
                own[key] = BoxDecision(key, row["decision"], row["label"], corners_in(row), row["among"])
        return {id_: some for id_, some in standing.items() if some}
