"""Adds a journal's rows to the set of their day, which then opens like any scored set.

Such a set only grows, and an id never stands for another image, so its version stays the same and a review can go on
meanwhile. Adding rows again changes nothing, so after a kill the whole journal is simply added once more.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.columns import FINGERPRINT
from gric_ray.data.embeddings.stored import Part, partitions_of
from gric_ray.data.sources.kinds import SERVED
from gric_ray.data.sources.parquet_embeddings import stored_embeddings
from gric_ray.errors import StorageError
from gric_ray.io import files, tables
from gric_ray.results.failures import ERRORS, cause
from gric_ray.results.layout import EMBEDDINGS_DIR, ERRORS_DIR, SCORES
from gric_ray.results.records import ScoredRecord, SetRecord, SetVersion, SourceRecord
from gric_ray.results.scores import GROUP, write_scores
from gric_ray.results.writer import FolderWriter

_OWN_COLUMNS = ("time", "name")  # carried into the review and exports, as --keep-columns are


def by_day(rows: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    """Split a journal's rows by their date in UTC."""
    dates = rows["time"].cast(pa.timestamp("us")).cast(pa.date32())
    return ((day.isoformat(), rows.filter(pc.equal(dates, day))) for day in sorted(pc.unique(dates).to_pylist()))


@dataclass(frozen=True)
class ServedDay:
    """The images that the folder's detector answered on one day."""

    writer: FolderWriter
    date: str
    images: SetVersion

    @classmethod
    def open(cls, writer: FolderWriter, date: str) -> Self:
        """Find or start the day's set. It is live-DATE; or live-DATE.2, once that has moved to history/, and so on."""
        manifest = writer.manifest
        taken = {name for name, images in manifest.listed.items() if images.kind != SERVED}
        taken |= {day.set for day in manifest.days} | (manifest.sets.keys() - manifest.listed.keys())
        names = (f"live-{date}" + f".{number}" * (number > 1) for number in itertools.count(1))
        name = next(name for name in names if name not in taken)
        if name not in manifest.listed:
            folder = writer.layout.of_set(EMBEDDINGS_DIR, name)
            key = tables.digest_of([SERVED, folder])
            writer.add_served_set(SetVersion(key, key, SERVED, name), SourceRecord(folder, folder))
        return cls(writer, date, writer.manifest.listed[name])

    def add(self, rows: pa.Table) -> None:
        """Store some of the journal's rows. The answers go with the embeddings, where `derive_scores` reads them."""
        layout, is_scored = self.writer.layout, pc.is_null(rows["error"])
        failed, pictured = rows.filter(pc.invert(is_scored)), rows.filter(pc.is_valid(rows["jpeg"]))
        errors = {"id": failed["id"], "reason": failed["error"], FINGERPRINT: pa.nulls(len(failed))}
        self.writer.lease.require()
        _add_new(self._folder(ERRORS_DIR), pa.table(errors, ERRORS))
        _add_new(layout.of_version("thumbnails", str(self.images.version)), pictured.select(["id", "jpeg"]))
        _add_new(self._folder(EMBEDDINGS_DIR), rows.filter(is_scored).drop_columns(["jpeg", "error"]))

    def derive_scores(self) -> SetRecord:
        """Write the files of scores from all that was added. Returns the set's record, with no verdict yet."""
        name, folder, layout = self.images.set, self._folder(EMBEDDINGS_DIR), self.writer.layout
        partitions = partitions_of(stored_embeddings(folder).files) if tables.parts(folder) else []
        written = {layout.scores_file(name, number): partition for number, partition in enumerate(partitions)}
        for url, partition in written.items():
            write_scores(url, _as_scores(pa.concat_tables(files.map_requests(folder, _answers_in, partition.parts))))
        for url in tables.parts(self._folder(SCORES)).keys() - written.keys():  # after a damaged file was moved away
            files.remove(url)
        scored = sum(partition.rows for partition in partitions)
        reasons = (table["reason"].to_pylist() for table in tables.read_parts(self._folder(ERRORS_DIR), ["reason"]))
        failures = Counter(map(cause, itertools.chain.from_iterable(reasons)))
        record = SetRecord(
            source=folder,
            root=folder,
            kind=SERVED,
            listed=scored + failures.total(),
            failed=failures.total(),
            ignored=0,
            encoded=scored,
            incomplete=(),
            failures=dict(failures.most_common()),
            kept_labels=None,
            ignores_labels=False,
            images=self.images,
        )
        return record.extended(ScoredRecord, columns=_OWN_COLUMNS, date=self.date, scored=scored) if scored else record

    def _folder(self, part: str) -> str:
        return self.writer.layout.of_set(part, self.images.set)


def _add_new(folder: str, rows: pa.Table) -> None:
    """Store the rows whose ids the folder lacks, each once, in a file that sorts after the others."""
    if not len(rows):
        return
    parts = tables.parts(folder)
    rows = rows.take(pc.index_in(pc.unique(rows["id"]), rows["id"].combine_chunks()))
    for stored in files.map_requests(folder, lambda part: _read(*part, ["id"]), parts.items()):
        rows = rows.filter(pc.invert(pc.is_in(rows["id"], stored["id"].combine_chunks())))
    if len(rows):
        last = int(max(parts).removesuffix(".parquet").rpartition("-")[2], 16) if parts else 0
        tables.write_table(f"{folder}/part-{last + 1:020x}.parquet", rows)


def _read(url: str, size: int, columns: list[str]) -> pa.Table:
    if (table := tables.read_unless_damaged(url, size, columns)) is None:
        raise StorageError(f"{url} is damaged; restore it, or move it away to go on without its images")
    return table


def _answers_in(part: Part) -> pa.Table:
    with tables.open_parquet(part.url, part.size) as file:
        return file.read([name for name in file.schema_arrow.names if name != "embedding"], use_threads=False)


def _as_scores(answers: pa.Table) -> pa.Table:
    """Give answers the columns that a job's scores have. Judging the set fills in the q-values and groups."""
    count, scores = len(answers), answers.drop_columns(list(_OWN_COLUMNS))
    scores = scores.add_column(1, "label", pa.nulls(count, pa.string()))
    scores = scores.append_column("q_value", pa.nulls(count, pa.float64()))
    scores = scores.append_column(GROUP, pa.nulls(count, pa.string()))
    for name in _OWN_COLUMNS:
        scores = scores.append_column(name, answers[name])
    return scores
