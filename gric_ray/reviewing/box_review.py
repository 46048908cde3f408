"""The boxes of one result, opened for review: its suspects, worst first, and the decisions on them."""

import functools
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.boxes.findings import (
    ADD,
    BOX_FINDINGS,
    SUGGESTED_EDGES,
    Row,
    corners_in,
    reason_for,
    severity,
)
from gric_ray.data.rows import Array
from gric_ray.errors import InputError
from gric_ray.io import tables
from gric_ray.results.boxes.decisions import BoxDecision, BoxDecisionLog, Standing
from gric_ray.results.boxes.suspects import box_files, decision_on, has_boxes, suspects_in
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.results.writer import FolderWriter

_SUSPECTS = pa.unify_schemas([BOX_FINDINGS, pa.schema({"set": pa.string(), "url": pa.string(), "score": pa.float64()})])


@dataclass(frozen=True)
class SuspectFilter:
    """Which suspects to show. An empty field allows any. `state` is "undecided" or "decided"."""

    set: str = ""
    fault: str = ""
    label: str = ""
    state: str = ""


class BoxReview:
    """Holds the suspects in memory. An image's other boxes are read when it is opened."""

    def __init__(self, folder: ResultFolder) -> None:
        self.folder, self.results = folder, {one.name: one for one in folder.result_sets if has_boxes(one)}
        if not self.results:
            raise InputError(f"{folder.root} holds no audit of boxes; make one with gric-ray audit --boxes")
        self._lock, self._read_urls = threading.RLock(), set[str]()
        self._log, self._standing = BoxDecisionLog.read(folder, []), {name: Standing() for name in self.results}
        self._file = functools.lru_cache(8)(tables.read_table)
        pieces = [_with_place(one.name, url) for one in self.results.values() for url in box_files(folder, one)]
        order = [("score", "descending"), ("set", "ascending"), ("id", "ascending"), ("box_key", "ascending")]
        self._suspects = pa.concat_tables([_SUSPECTS.empty_table(), *pieces]).sort_by(order).combine_chunks()

    def progress(self) -> Row:
        """Count the suspects: in all, those that are decided, and by fault."""
        is_decided, faults = self._are_decided(), Counter(pc.list_flatten(self._suspects["faults"]).to_pylist())
        return {"suspects": len(is_decided), "decided": int(is_decided.sum()), "faults": faults}

    def suspects(self, wanted: SuspectFilter, start: int, count: int) -> Row:
        """Return how many suspects a filter shows, and those of them whose `rank` among all is `start` or more."""
        rows, shown = self._suspects, np.ones(len(self._suspects), bool)
        if wanted.set:
            shown &= np.asarray(pc.equal(rows["set"], wanted.set))
        if wanted.label:
            shown &= np.asarray(pc.equal(pc.coalesce(rows["label"], rows["suggested_label"], ""), wanted.label))
        if wanted.fault:
            owners = pc.list_parent_indices(rows["faults"]).filter(
                pc.equal(pc.list_flatten(rows["faults"]), wanted.fault)
            )
            shown &= np.isin(np.arange(len(rows)), owners)
        if wanted.state:
            shown &= self._are_decided() == (wanted.state == "decided")
        ranks = (np.flatnonzero(shown[start:])[:count] + start).tolist()
        page = zip(ranks, rows.take(pa.array(ranks, pa.int64())).to_pylist(), strict=True)
        return {
            "count": int(shown.sum()),
            "suspects": [self._shown(row["set"], row) | {"rank": at} for at, row in page],
        }

    def boxes_of(self, name: str, id_: str) -> list[Row]:
        """Describe an image's given boxes, its flagged proposals, and the boxes that a reviewer has added to it."""
        rows, decisions = self.rows_of(name, id_), self.decisions_on(name, id_)
        shown = [self._shown(name, row) for row in rows if row["box"] or row["faults"]]
        taken = {box["decision"]["key"] for box in shown if box["decision"]}
        drawn = (one for key, one in decisions.items() if key not in taken and one.decision == ADD)
        blank: Row = {"set": name, "id": id_, "box": None, "label": None, "faults": [], "reason": "", "is_crowd": False}
        return shown + [
            blank
            | {"key": one.box_key, "corners": one.corners, "suggested_label": one.label, "decision": _as_shown(one)}
            for one in drawn
        ]

    def rows_of(self, name: str, id_: str) -> list[Row]:
        """Return the findings of an image that has a suspect."""
        rows = self._suspects
        urls = rows["url"].filter(pc.and_(pc.equal(rows["set"], name), pc.equal(rows["id"], id_)))
        if not len(urls):
            raise InputError(f"The set {name} has no suspect box in {id_}.")
        table = self._file(urls[0].as_py())
        return list(table.filter(pc.equal(table["id"], id_)).to_pylist())

    def decisions_on(self, name: str, id_: str) -> dict[str, BoxDecision]:
        with self._lock:
            self._read_new_decisions()
            return self._standing[name].get(id_, {})

    def store(self, result: ResultSet, decisions: Sequence[tuple[str, BoxDecision]]) -> None:
        with self._lock:
            self._read_new_decisions()
            FolderWriter.add_box_decisions(
                self.folder, BoxDecisionLog.of(result.images, decisions, self._log.next_time)
            )
            self._read_new_decisions()

    def _shown(self, name: str, row: Row) -> Row:
        decision = decision_on(row, self._standing[name].get(row["id"], {}))
        same = {
            key: row[key] for key in ("id", "box", "label", "suggested_label", "faults", "is_crowd", "suggested_action")
        }
        places = {"corners": corners_in(row), "suggested_corners": corners_in(row, SUGGESTED_EDGES)}
        own = {
            "set": name,
            "key": row["box_key"],
            "reason": reason_for(row),
            "decision": decision and _as_shown(decision),
        }
        return same | places | own

    def _are_decided(self) -> Array:
        with self._lock:
            self._read_new_decisions()
            ids = pa.array({id_ for some in self._standing.values() for id_ in some}, pa.string())
            found = np.array(pc.is_in(self._suspects["id"], ids), bool)
            rows = (
                self._suspects.filter(found).select(["set", "id", "box", "box_key", "x0", "y0", "x1", "y1"]).to_pylist()
            )
            found[found] = [bool(decision_on(row, self._standing[row["set"]].get(row["id"], {}))) for row in rows]
            return found

    def _read_new_decisions(self) -> None:
        """Take in what was stored since the last call, by this review or by another."""
        if urls := [url for url in tables.parts(self.folder.owner.layout.box_decisions) if url not in self._read_urls]:
            new = BoxDecisionLog.read(self.folder, urls)
            self._standing = {name: new.about(one.images, self._standing[name]) for name, one in self.results.items()}
            self._log = BoxDecisionLog.joined([self._log, new])
            self._read_urls.update(urls)


def _with_place(name: str, url: str) -> pa.Table:
    rows = suspects_in(url).to_pylist()
    return pa.Table.from_pylist([row | {"set": name, "url": url, "score": severity(row)} for row in rows], _SUSPECTS)


def _as_shown(one: BoxDecision) -> Row:
    return {"key": one.box_key, "decision": one.decision, "label": one.label, "corners": one.corners}
