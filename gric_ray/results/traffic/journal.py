"""The journal, to which a service writes its answers every few seconds.

Writing only adds a file, so it needs no lease, and several services of one detector can share a folder. Each detector
has a subfolder with a copy of itself, so that its answers can be judged even after it has been fitted again.
"""

import json
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from gric_ray.data.embeddings.columns import ENCODER_KEY, FORMAT, FORMAT_KEY, embedding_array
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array
from gric_ray.data.sources.walk import file_info
from gric_ray.detection.detector import Detector
from gric_ray.errors import StorageError
from gric_ray.io import files, tables
from gric_ray.io.serialisation import read_json, write_json
from gric_ray.results.layout import FolderLayout
from gric_ray.results.same_fit import fit_digest

MAX_ROWS = 4096  # of one file, and of the pieces in which the journal is read

_FORMAT = 1
_ABOUT = pa.schema({"id": pa.string(), "time": pa.timestamp("us", "UTC"), "name": pa.string(), "jpeg": pa.binary()})


class Entry(NamedTuple):
    """One answered image."""

    id: str
    time: datetime
    name: str | None  # what the client called it
    jpeg: bytes | None  # its thumbnail, if it was flagged
    answer: dict[str, Any]  # the columns of `Scorer.score`
    embedding: Array


@dataclass(frozen=True)
class Journal:
    """The folder with one detector's entries."""

    folder: str

    @classmethod
    def create(cls, layout: FolderLayout, detector: Detector, detector_from: str | None) -> Self:
        """Start or reopen a detector's journal. `detector_from` is the folder of its fit."""
        folder = f"{layout.journal}/{fit_digest(detector)}-{detector.false_alarm_rate}"
        if not file_info(f"{folder}/detector/detector.json"):
            detector.save(f"{folder}/detector")
        write_json(f"{folder}/journal.json", {"detector_from": detector_from}, _FORMAT)
        return cls(folder)

    @property
    def fit(self) -> str:
        """The `fit_digest` of its detector."""
        return self.folder.rpartition("/")[2].partition("-")[0]

    def detector(self) -> Detector:
        return Detector.load(self.folder)

    def detector_from(self) -> str | None:
        return (read_json(f"{self.folder}/journal.json", _FORMAT) or {}).get("detector_from")

    def write(self, entries: Sequence[Entry], answers: pa.Schema, encoder: EncoderSpec) -> None:
        """Store up to `MAX_ROWS` entries, whose answers have this schema, in a new file that sorts last."""
        rows = [entry._asdict() | entry.answer for entry in entries]
        table = pa.Table.from_pylist(rows, pa.schema([*_ABOUT, *answers]))
        table = table.append_column("embedding", embedding_array(np.stack([entry.embedding for entry in entries])))
        metadata = {ENCODER_KEY: json.dumps(encoder.to_json()), FORMAT_KEY: str(FORMAT)}
        url = f"{self.folder}/part-{time.time_ns():016x}{secrets.token_hex(2)}.parquet"
        tables.write_table(url, table.replace_schema_metadata(metadata))


def waiting_files(layout: FolderLayout) -> dict[Journal, list[str]]:
    """Return the files of each journal that has any, the journal with the oldest file first."""
    journals = (Journal(f"{layout.journal}/{name}") for name in files.sizes(layout.journal))
    found = [(journal, urls) for journal in journals if (urls := list(tables.parts(journal.folder)))]
    return dict(sorted(found, key=lambda pair: pair[1][0].rpartition("/")[2]))


def read_entries(urls: Iterable[str]) -> Iterator[pa.Table]:
    """Yield the rows of a journal's files, a few thousand at a time."""
    waiting: list[pa.Table] = []
    for url in urls:
        try:
            table = tables.read_table(url)
        except tables.DAMAGE_ERRORS as error:
            raise StorageError(f"{url} is damaged; move it away to go on without its images") from error
        if sum(map(len, waiting)) + len(table) > MAX_ROWS and waiting:
            yield pa.concat_tables(waiting)
            waiting = []
        waiting.append(table)
    if waiting:
        yield pa.concat_tables(waiting)
