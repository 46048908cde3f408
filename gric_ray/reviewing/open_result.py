"""One finished result, opened for review: its queries, pictures and searches, and the decisions on its images."""

import functools
import tempfile
import threading
from collections.abc import Collection, Sequence
from datetime import datetime

import pyarrow as pa

from gric_ray.errors import InputError
from gric_ray.results.decisions import DecisionLog, DecisionReader
from gric_ray.results.folder import ResultFolder
from gric_ray.results.staleness import out_of_date
from gric_ray.reviewing.box_review import BoxReview
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.learned_order import LearnedOrder
from gric_ray.reviewing.prepared_images import PreparedImages
from gric_ray.reviewing.queries import ResultQueries, Row
from gric_ray.reviewing.search import SimilaritySearch
from gric_ray.reviewing.thumbnails import Thumbnails


class OpenResult:
    """A result folder as one job left it, or one entry of its history. `closing` stops its background work."""

    def __init__(self, root: str, closing: threading.Event) -> None:
        self.folder = folder = ResultFolder.finished(root)
        if not folder.results:
            raise InputError(f"{root} holds embeddings alone; audit or score them first")
        self._lock, self._reader = threading.RLock(), DecisionReader(folder)
        self._log = self._reader.read_new()
        self._decided = {(result.part, result.name): self._log.about(result.images) for result in folder.result_sets}
        self._standing: dict[str, pa.Table] = {}
        self._files = tempfile.TemporaryDirectory(prefix="gric-ray-")  # removed when no request needs it any more
        self.queries = ResultQueries(folder, self._files.name)
        self.search = SimilaritySearch(folder, self.queries)
        self.thumbnails = Thumbnails(folder, self.queries, self.search)
        prepare = functools.partial(PreparedImages, folder, self.queries, self.search, closing)
        order = functools.partial(LearnedOrder, self.queries, prepare=prepare)
        self._learned_orders = functools.lru_cache(2)(lambda part, name: order(Filter(part, name)))
        self._last_order: LearnedOrder | None = None
        unused = (self._log.note_on_unused(r.images, self._decided[r.part, r.name]) for r in folder.result_sets)
        self.notes = [*out_of_date(folder, folder.result_sets, self._log), *dict.fromkeys(filter(None, unused))]

    @functools.cached_property
    def boxes(self) -> BoxReview:
        return BoxReview(self.folder)

    def close(self) -> None:
        self._files.cleanup()

    def learned_order(self, part: str, name: str) -> LearnedOrder:
        """Return the learned order of the sets that `sets_of` gives. The first call starts to prepare it."""
        sets = self.queries.sets_of(part, name)
        with self._lock:
            self._last_order = self._learned_orders(part, sets[0] if len(sets) == 1 else "")
            return self._last_order

    def known_fingerprints(self, part: str, name: str, ids: Sequence[str]) -> dict[str, list[str]]:
        """Return those of these images' fingerprints that were read for the learned order. A search takes longer."""
        if (order := self._last_order) is None or order.whole.part != part or order.wait_until_ready(0):
            return {}
        return order.prepared.fingerprints(name, ids)

    def decided(self, part: str) -> pa.Table:
        """Return the set, id, decision and label of each decided image of a part, oldest first."""
        self.queries.sets_of(part)  # refuses an unknown part
        with self._lock:
            self._read_new_decisions()
            if part not in self._standing:
                standing = ((name, self._decided[part, name].standing) for name in self.folder.results[part])
                named = (rows.append_column("set", pa.repeat(name, len(rows))) for name, rows in standing)
                self._standing[part] = (
                    pa.concat_tables(named).sort_by("time").select(["set", "id", "decision", "label"])
                )
            return self._standing[part]

    def latest_decisions(self, part: str, name: str, ids: Collection[str]) -> dict[str, Row]:
        """Return the last decision, label and time of those of these images that ever had one, by id."""
        with self._lock:
            self._read_new_decisions()
            return self._latest(part, name, ids)

    def described(self, part: str, rows: Sequence[Row]) -> list[Row]:
        """Add what the page needs to rows of `set` and `id`: which files they stand for, and their decisions.

        `revision` is the time of an image's last decision. The page uses it to ignore answers that arrive late.
        """
        known: dict[str, tuple[Row, dict[str, Row]]] = {}
        with self._lock:
            self._read_new_decisions()
            for name in {row["set"] for row in rows}:
                images = self.folder.results[part][name].images
                latest = self._latest(part, name, [row["id"] for row in rows if row["set"] == name])
                about = {"part": part, "date": images.date, "version": images.version}
                known[name] = about | {"has_files": images.listings is not None}, latest
        return [row | known[row["set"]][0] | _as_shown(known[row["set"]][1].get(row["id"])) for row in rows]

    def served(self, part: str, rows: Sequence[Row]) -> list[Row]:
        """Describe a page of rows, and get ready to serve their pictures."""
        self.thumbnails.expect(part, rows)
        return self.described(part, rows)

    def next_time(self) -> datetime:
        """Return a time for a new decision, which is after all that are stored."""
        with self._lock:
            self._read_new_decisions()
            return self._log.next_time

    def _latest(self, part: str, name: str, ids: Collection[str]) -> dict[str, Row]:
        return {row["id"]: row for row in self._decided[part, name].only(ids).latest.to_pylist()}

    def _read_new_decisions(self) -> None:
        if len(new := self._reader.read_new()):
            self._log, self._standing = DecisionLog.joined([self._log, new]), {}
            for result in self.folder.result_sets:
                self._decided[result.part, result.name] += new.about(result.images)


def _as_shown(latest: Row | None) -> Row:
    if latest is None:
        return {"decision": None, "new_label": None, "revision": 0}
    return {"decision": latest["decision"], "new_label": latest["label"], "revision": latest["time"].timestamp()}
