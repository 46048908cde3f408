"""What the server keeps between requests: the result as it is now, and the decisions."""

import tempfile
import threading
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.sources.walk import stat_file
from gric_ray.errors import GricRayError, InputError
from gric_ray.io import tables
from gric_ray.results import decisions
from gric_ray.results.folder import Output, scored
from gric_ray.reviewing.queries import ResultQueries
from gric_ray.reviewing.search import SimilaritySearch
from gric_ray.reviewing.thumbnails import Thumbnails


class BusyError(GricRayError):
    """A job is writing the folder."""


class Result:
    """One finished job's view of the folder."""

    def __init__(self, output: Output) -> None:
        self.run = output.run()
        if not (scored(self.run["sets"]) or self.run.get("audits")):
            raise InputError(f"{output.root} holds embeddings alone; audit or score them first")
        self._files = tempfile.TemporaryDirectory(prefix="gric-ray-")  # removed when no request needs it any more
        self.queries = ResultQueries(output, self.run, self._files.name)
        self.search = SimilaritySearch(output, self.run, self.queries)
        self.thumbnails = Thumbnails(output, self.queries, self.search)

    def close(self) -> None:
        self._files.cleanup()


class ReviewSession:
    """Other servers and jobs may write the folder meanwhile, so each request looks again."""

    def __init__(self, output: Output) -> None:
        self.output, self._lock = output, threading.Lock()
        self._version = stat_file(output.run_file, "").version
        self._result = Result(output)
        self._read: set[str] = set()
        self._every = self._standing = decisions.DECISIONS.empty_table()

    def close(self) -> None:
        self._result.close()

    def result(self) -> Result:
        with self._lock:
            run = stat_file(self.output.run_file, "")
            if run.problem:
                raise BusyError(
                    "A job is writing this folder. Your decisions are safe; try again when it has finished."
                )
            if run.version != self._version:
                self._result, self._version = Result(self.output), run.version
            return self._result

    def decided(self) -> pa.Table:
        """The decisions that stand, oldest first."""
        result = self.result()
        with self._lock:
            if new := tables.parts(self.output.decisions).keys() - self._read:
                self._every = pa.concat_tables([self._every, *map(tables.read_table, new)]).combine_chunks()
                self._standing, self._read = decisions.standing([self._every]), self._read | new
            return decisions.about(self._standing, result.run["sets"] | result.run.get("audits", {}))

    def decide(self, rows: list[dict[str, Any]]) -> None:
        """Returns once they are stored. They come after every earlier one, even if the clock was set back."""
        run = self.result().run
        self.decided()
        latest = pc.max(self._every["time"]).as_py() or datetime.min.replace(tzinfo=UTC)
        time, records = max(datetime.now(UTC), latest + timedelta(microseconds=1)), run["sets"] | run.get("audits", {})
        marks = {name: {"time": time, "source": r["source"], "date": r.get("date")} for name, r in records.items()}
        decisions.add(self.output, pa.Table.from_pylist([row | marks[row["set"]] for row in rows], decisions.DECISIONS))
