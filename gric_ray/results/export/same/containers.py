"""Copies sources of tars, zips or Parquet files. Each task rewrites one file, which keeps its name."""

import contextlib
import itertools
import os
import posixpath
import zipfile
from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.sources.parquet_images import ParquetImages
from gric_ray.data.sources.tars import TAR_ERRORS
from gric_ray.data.sources.walk import File
from gric_ray.errors import BadImageError, InputError, first_line
from gric_ray.io import files, tables
from gric_ray.io.parallel import ParallelMap
from gric_ray.io.sorting import external_sort
from gric_ray.results.export.destination import Destination
from gric_ray.results.export.same import archives, parquet_rows
from gric_ray.results.export.same.source import SetSource, require_same_kind
from gric_ray.results.export.samples import Piece, Tally, from_table, pieces_of, samples_of, to_table
from gric_ray.results.fingerprints import file_state, state_at

_DAMAGE = (*TAR_ERRORS, *tables.DAMAGE_ERRORS, zipfile.BadZipFile, NotImplementedError)


def require_known_labels(source: SetSource) -> None:
    """Refuse new labels that the source's files cannot hold, as far as that is known without reading a tar."""
    if source.result.images.set_version.kind == ParquetImages.name:
        parquet_rows.require_known_labels(source)
        return
    for item, label in source.relabelled:
        if item.label in item.id.split("/")[1:-1]:
            source.require_class_folders(item, label)
        else:
            require_same_kind(item, label)


def copy_containers(source: SetSource, destination: Destination, parallel_map: ParallelMap) -> Tally:
    pieces, total = [piece for piece in pieces_of(source.selection) if piece.set == source.name], Tally()
    ordered = external_sort(parallel_map(partial(_samples, source), pieces), [("url", "ascending")])
    for tally in parallel_map(partial(_copy, source, destination), _by_file(ordered)):
        total.add(tally)
    return total


def _samples(source: SetSource, piece: Piece) -> pa.Table:
    samples = samples_of(source.selection, piece, with_masks=False)
    urls = pa.array([sample.item.url for sample in samples], pa.binary())
    return to_table(source.selection, samples).append_column("url", urls)


def _by_file(ordered: Iterable[pa.Table]) -> Iterator[pa.Buffer]:
    """Yield the samples of each file, from tables that are sorted by URL."""
    runs = ((url, table.filter(pc.equal(table["url"], url))) for table in ordered for url in pc.unique(table["url"]))
    for _, same in itertools.groupby(runs, lambda run: run[0]):
        yield tables.to_bytes(pa.concat_tables(table for _, table in same))


def _copy(source: SetSource, destination: Destination, packed: pa.Buffer) -> Tally:
    samples, images, tally = from_table(tables.from_bytes(packed)), source.result.images, Tally()
    first = samples[0].item
    url = os.fsdecode(first.url)
    file = File(url, files.without_query(url)[len(images.source.root) + 1 :], first.file_size, first.version)
    places = {sample.part: destination.url(sample.part, _place(source, file.name)) for sample in samples}
    if all(map(destination.has, places.values())):
        return Tally(len(samples))
    if state_at(url) != file_state(first.file_size, first.version):  # then only the bytes can tell
        by_id = {sample.item.id: sample for sample in samples}
        for item, data in images.read(sample.item for sample in samples):
            if isinstance(data, BadImageError):
                tally.lose(by_id[item.id], data)
    if tally.lost:
        return tally
    copy = parquet_rows.copy_rows if images.set_version.kind == ParquetImages.name else archives.copy_archive
    with contextlib.ExitStack() as stack:
        outputs = {part: stack.enter_context(files.writing(place)) for part, place in places.items()}
        try:
            tally = copy(source, file, samples, outputs)
        except _DAMAGE as error:
            if getattr(error, "errno", None):  # the disk's fault, not the file's
                raise
            raise InputError(
                f"cannot copy {url}, which is damaged ({first_line(error)}); choose another --format"
            ) from error
        if tally.copied != len(samples):
            raise InputError(f"{url} no longer holds the images that were listed; run the job again")
    return tally


def _place(source: SetSource, name: str) -> str:
    """Return a file's path in its part. In a split it leaves its folders, which may name the source's own splits."""
    base = posixpath.basename(name)
    if not source.selection.is_split or (base == name and not source.selection.is_pooled):
        return name
    return f"{tables.digest_of([source.name, name])[:12]}-{base}"
