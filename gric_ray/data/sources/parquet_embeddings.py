"""Opens Parquet files that have an `embedding` column. They are read in place: nothing is encoded or copied."""

import functools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gric_ray.data.decoding.levels import merge_levels
from gric_ray.data.embeddings.columns import ENCODER_KEY, FORMAT, FORMAT_KEY
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.embeddings.stored import EmbeddingFiles, Failure, Part
from gric_ray.data.sources.base import printable
from gric_ray.data.sources.parquet_images import class_names
from gric_ray.data.sources.walk import File
from gric_ray.errors import InputError, first_line
from gric_ray.io import files, tables
from gric_ray.io.serialisation import check_format

PART_ROWS = 32_768


@dataclass
class _Footer:
    parts: list[Part] = field(default_factory=list)
    dimensions: Counter[int] = field(default_factory=Counter)
    encoder: EncoderSpec | None = None
    names: dict[str, str] = field(default_factory=dict)
    problem: str | None = None


@dataclass(frozen=True)
class FoundEmbeddings:
    """A source's embeddings, with the model that made them, its class names, and the files that cannot be read."""

    files: EmbeddingFiles
    encoder: EncoderSpec | None
    names: dict[str, str]
    damaged: list[Failure]
    source_files: Sequence[File] = ()


def open_embeddings(source: str, found: Sequence[File]) -> FoundEmbeddings:
    """Read the files' footers, and refuse a mix of models."""
    footers = list(files.map_requests(source, _read_footer, found))
    encoders = {footer.encoder.identity: footer.encoder for footer in footers if footer.encoder}
    if len(encoders) > 1:
        raise InputError(f"{source} mixes embeddings of {' and '.join(map(str, encoders.values()))}")
    encoder = next(iter(encoders.values()), None)
    if encoder:
        every = {footer.encoder.levels for footer in footers if footer.encoder}
        levels = functools.reduce(lambda a, b: merge_levels(a, b, f"{source} mixes embeddings"), every)
        modes = {footer.encoder.decoding for footer in footers if footer.encoder}
        encoder = replace(encoder, levels=levels, decoding=modes.pop() if len(modes) == 1 else None)
    dimensions = sum((footer.dimensions for footer in footers), Counter[int]())
    damaged = [(printable(f.name), footer.problem) for f, footer in zip(found, footers, strict=True) if footer.problem]
    if not dimensions:
        raise InputError(f"{source} holds no embeddings" + (f" ({damaged[0][1]})" if damaged else ""))
    return FoundEmbeddings(
        EmbeddingFiles(
            [part for footer in footers for part in footer.parts],
            dimensions.most_common(1)[0][0],
            label_column=found[0].label_column,
        ),
        encoder,
        {label: name for footer in footers for label, name in footer.names.items()},
        damaged,
        found,
    )


def stored_embeddings(*folders: str) -> FoundEmbeddings:
    """Open the part files that a job wrote into these folders."""
    parts = (part for folder in folders for part in tables.parts(folder).items())
    return open_embeddings(folders[0], [File(url, url.rpartition("/")[2], size, "") for url, size in parts])


def _read_footer(file: File) -> _Footer:
    try:
        with tables.open_parquet(file.url, file.size) as parquet:
            schema = parquet.schema_arrow
            column = tables.column_named(schema, "embedding")
            if column is None:
                return _Footer(problem=f"no embedding column: it has {schema.names}")
            metadata = schema.metadata or {}
            check_format(int(metadata.get(FORMAT_KEY, 1)), FORMAT, file.url)
            encoder = _encoder(metadata[ENCODER_KEY]) if ENCODER_KEY in metadata else None
            return _Footer(
                _parts(file, parquet), _lengths(file, parquet, column), encoder, class_names(schema, file.label_column)
            )
    except tables.DAMAGE_ERRORS as error:
        return _Footer(problem=f"damaged Parquet file: {first_line(error)}")


@functools.lru_cache(8)
def _encoder(record: bytes) -> EncoderSpec:
    return EncoderSpec.from_json(json.loads(record))


def _parts(file: File, parquet: pq.ParquetFile) -> list[Part]:
    runs: dict[int, list[tuple[int, int, int]]] = {}
    first = 0
    for group in range(parquet.num_row_groups):
        rows = parquet.metadata.row_group(group).num_rows
        runs.setdefault(first // PART_ROWS, []).append((group, first, rows))
        first += rows
    return [Part(file.url, file.size, printable(file.name), tuple(groups)) for groups in runs.values()]


def _lengths(file: File, parquet: pq.ParquetFile, column: str) -> Counter[int]:
    """Count the rows by the length of their vectors, judging by the first few where the type does not say."""
    kind = parquet.schema_arrow.field(column).type
    kind = getattr(kind, "storage_type", kind)
    values = getattr(kind, "value_type", pa.null())
    if not (pa.types.is_floating(values) or pa.types.is_integer(values)):
        raise InputError(f"the embedding column of {file.url} holds {kind}, not lists of numbers")
    rows = parquet.metadata.num_rows
    if pa.types.is_fixed_size_list(kind):
        return +Counter({kind.list_size: rows})
    try:
        for batch in parquet.iter_batches(64, columns=[column], use_threads=False):
            lists = getattr(batch.column(0), "storage", batch.column(0))
            if lengths := Counter(filter(None, pc.list_value_length(lists).to_pylist())):
                return Counter({lengths.most_common(1)[0][0]: rows})
    except tables.DAMAGE_ERRORS:
        pass  # reading the rows reports it, and keeps the row groups that are whole
    return Counter()
