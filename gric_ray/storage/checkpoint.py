"""A set's stored embeddings and error rows, which double as the checkpoint of its encoding.

Every row carries the `stamp` of the file it came from. A row whose stamp is no longer in the listing
is stale, and an image with no current row is still to do. Nothing else records progress.
"""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gric_ray.fitting.rows import Array
from gric_ray.storage import files, tables
from gric_ray.storage.embeddings import ENCODER_KEY, Failure, embedding_array
from gric_ray.storage.output import FORMAT

ERRORS = pa.schema({"id": pa.string(), "reason": pa.string(), "stamp": pa.int64()})


@dataclass(frozen=True)
class Checkpoint:
    """`attempt` is mixed into the stamps of error rows, so other limits or codecs give those images another try."""

    embeddings: str
    errors: str
    encoder: dict[str, object]
    attempt: int

    def write_embeddings(self, items: pa.Table, vectors: Array) -> None:
        table = items.select(["id", "label"]).append_column("embedding", embedding_array(vectors))
        metadata = {ENCODER_KEY: json.dumps(self.encoder), b"gric_ray.format": str(FORMAT)}
        table = table.append_column("stamp", items["stamp"]).replace_schema_metadata(metadata)
        tables.write_table(tables.part_url(self.embeddings, items["stamp"].to_pylist()), table)

    def write_errors(self, items: pa.Table, reasons: Sequence[str], *, final: Sequence[bool]) -> None:
        """A failure that is not `final` may pass, so the next run tries its image again."""
        stamps = items["stamp"].to_numpy() ^ np.where(final, self.attempt, ~self.attempt)
        table = pa.table([items["id"], reasons, stamps], schema=ERRORS)
        tables.write_table(tables.part_url(self.errors, stamps.tolist()), table)

    def compare(
        self, listing: pa.Table, wanted: Array, *, accept_passing_failures: bool
    ) -> tuple[Array, dict[str, Array]]:
        """Which listed images have a current row, and which rows of each part are current. Changes nothing.

        An image that is not `wanted` this time keeps its embedding, but not its error row.
        """
        stamps = listing["stamp"].to_numpy()
        order = np.argsort(stamps)
        ascending, done = stamps[order], np.zeros(len(stamps), dtype=bool)

        def claim(rows: Array, allowed: Array | None = None) -> Array:
            position = order[np.searchsorted(ascending, rows) % len(stamps)]
            current = (stamps[position] == rows) & ~done[position] & (True if allowed is None else allowed[position])
            done[position[current]] = True
            return current

        keep = {url: claim(rows) for url, rows in _read_stamps(self.embeddings).items()}
        for url, rows in _read_stamps(self.errors).items():
            keep[url] = claim(rows ^ self.attempt, wanted)
            if accept_passing_failures:
                keep[url] |= claim(rows ^ ~self.attempt, wanted)
        return done, keep


def _read_stamps(folder: str) -> dict[str, Array]:
    def stamps(part: tuple[str, int]) -> Array:
        try:
            with tables.open_parquet(*part) as file:
                return np.asarray(file.read(["stamp"], use_threads=False)["stamp"].fill_null(0))
        except tables.DAMAGE:
            return np.zeros(0, np.int64)  # holds nothing current, so it is dropped and its images are done again

    found = tables.parts(folder)
    with ThreadPoolExecutor(4 if files.is_local(folder) else files.CONNECTIONS) as pool:
        return dict(zip(found, pool.map(stamps, found.items()), strict=True))


def prune(url: str, keep: Array) -> None:
    """Leave only the rows to `keep` in a part."""
    if keep.any():
        tables.write_table(url, tables.read_table(url).filter(keep))
    else:
        files.remove(url)


def write_failures(folder: str, failures: Sequence[Failure], part: int) -> None:
    """Error rows that every run finds anew."""
    if failures:
        ids, reasons = zip(*failures, strict=True)
        table = pa.table([ids, reasons, pa.nulls(len(ids), pa.int64())], schema=ERRORS)
        tables.write_table(tables.part_url(folder, [part]), table)


def read_failures(folder: str) -> pa.Table:
    return pa.concat_tables([ERRORS.empty_table(), *map(tables.read_table, tables.parts(folder))])


def cause(reason: str) -> str:
    """A reason is `cause: detail`."""
    return reason.partition(": ")[0]
