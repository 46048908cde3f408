"""Rewrites the tables that have a row for each image: file lists, and Hugging Face's metadata files."""

import csv
import io
import itertools
import json
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from gric_ray.data.sources import file_lists
from gric_ray.data.sources.annotations import metadata
from gric_ray.data.sources.annotations.image_tables import normalised
from gric_ray.data.sources.annotations.metadata import Row
from gric_ray.data.sources.base import UniqueNames
from gric_ray.io import files, tables, text
from gric_ray.results.export.same import metadata_objects
from gric_ray.results.export.same.placements import Placement, Placements, annotation_key
from gric_ray.results.export.same.source import SetSource

_FILE_NAME = "file_name"


@dataclass(frozen=True)
class ImageTable:
    """A table of a source. Its paths start from the folder `scope`, and it is copied to `name`."""

    source: SetSource
    url: str
    scope: str
    name: str

    @cached_property
    def header(self) -> text.Header | None:
        """The header of a CSV file. JSON lines, Parquet and plain `path label` lines have none."""
        if self.url.endswith((".jsonl", ".parquet")):
            return None
        return file_lists.header_of(text.Text.at(self.url), self.source.label_column)

    @cached_property
    def columns(self) -> list[str]:
        names = list(map(UniqueNames(), self.header.cells)) if self.header else []
        gains_labels = self.header and "label" not in self.header.positions and self.source.spec.is_list
        return names + ["label"] * bool(gains_labels and self.source.relabelled)

    @property
    def form(self) -> tuple[str, ...]:
        """What two tables must share to be joined into one."""
        named = [self.columns[at] for at in self.header.positions.values()] if self.header else []
        return posixpath.splitext(self.name)[1], *named

    def rows_for(self, part: str, placements: Placements) -> Iterator[Row]:
        """Yield the rows of the images in one part of the copy, with their paths and labels as they are there."""
        path_column = self.columns[self.header.positions["path"]] if self.header else _FILE_NAME
        for row in self._edited_rows():
            for placed in self._find(str(row.get(path_column)), part, placements):
                copy = row | {path_column: self._path(row[path_column], placed)}
                for column in (name for name in row if name.endswith(("_file_name", "_file_names"))):
                    copy[column] = self._side_paths(row[column], part, placements)
                yield self._with_label(copy, placed.new_label) if placed.new_label else copy

    def write(self, file: BinaryIO, rows: Iterable[Row], columns: Sequence[str]) -> None:
        """Write rows in this table's format. Text is written as UTF-8."""
        if self.url.endswith(".parquet"):
            schema, rows = tables.read_table(self.url).schema, iter(rows)
            with pq.ParquetWriter(file, schema) as writer:
                while some := list(itertools.islice(rows, 8192)):
                    writer.write_table(pa.Table.from_pylist(some, schema))
            return
        stream = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        if self.header:
            table = csv.DictWriter(stream, columns, delimiter=self.header.separator, lineterminator="\n")
            table.writeheader()
            table.writerows(rows)
        elif self.url.endswith(".jsonl"):
            stream.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        else:
            stream.writelines(f"{row[_FILE_NAME]} {row['label']}".rstrip() + "\n" for row in rows)
        stream.detach()

    def _edited_rows(self) -> Iterator[Row]:
        """Yield the rows with the decisions on their boxes."""
        edits = {position: some for (url, position), some in self.source.table_edits.items() if url == self.url}
        if not edits:
            return self._rows()
        pattern = next(filter(metadata.objects_in, self._rows()))
        used = (one.get("id") for row in self._rows() for one in metadata.objects_in(row))
        ids = itertools.count(1 + max((id_ for id_ in used if isinstance(id_, int)), default=0))
        return (
            metadata_objects.edited(row, edits[at], pattern, ids) if at in edits else row
            for at, row in enumerate(self._rows())
        )

    def _rows(self) -> Iterator[Row]:
        if self.url.endswith((".parquet", ".jsonl")):
            return metadata.rows_of(self.url)
        contents = text.Text.at(self.url)
        if self.header:
            return (dict(zip(self.columns, cells, strict=False)) for cells in text.rows_under(contents, self.header))
        return ({_FILE_NAME: path, "label": label} for path, label in map(file_lists.split_line, text.lines(contents)))

    def _find(self, written: str, part: str, placements: Placements) -> list[Placement]:
        if self.source.spec.is_list:
            return placements.find(self.source.name, part, file_lists.id_of(written))
        keys = annotation_key(self.scope, written), self.scope + normalised(written)
        return placements.find(self.source.name, part, *keys)

    def _path(self, written: str, placed: Placement) -> str:
        """Return a file's path from the table's new folder, as the source spelled it if that still leads there."""
        path = posixpath.relpath(placed.name, posixpath.dirname(self.name) or ".")
        return written if posixpath.normpath(written) == path else path

    def _side_paths(self, cell: Any, part: str, placements: Placements) -> Any:
        if isinstance(cell, list):
            return [self._side_paths(one, part, placements) for one in cell]
        found = self._find(cell, part, placements) if isinstance(cell, str) else []
        return self._path(cell, found[0]) if found else cell

    def _with_label(self, row: Row, label: str) -> Row:
        if self.header and "label" in self.header.positions:
            return row | {self.columns[self.header.positions["label"]]: label}
        column = metadata.label_field(row, self.source.label_column)
        if column is None and self.source.has_class_folders:
            return row
        column = column or self.source.label_column or "label"
        return row | {column: int(label) if isinstance(row.get(column), int) and label.isdecimal() else label}


def write_joined(url: str, some: Sequence[ImageTable], part: str, placements: Placements) -> None:
    """Write one table with the rows that `some` tables have for a part. Nothing is written if there are none."""
    rows = (row for table in some for row in table.rows_for(part, placements))
    if first := list(itertools.islice(rows, 1)):
        columns = list(dict.fromkeys(column for table in some for column in table.columns))
        with files.writing(url) as file:
            some[0].write(file, itertools.chain(first, rows), columns)
