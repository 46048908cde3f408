"""`--format folders`: a folder for each class, with each image's masks beside it."""

import posixpath
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gric_ray.data.sources.side_files import stem_of
from gric_ray.io import files
from gric_ray.io.parallel import ParallelMap
from gric_ray.results.export.destination import Destination
from gric_ray.results.export.names import hashed_name, is_safe_path, safe_folder
from gric_ray.results.export.samples import Piece, Sample, Tally, load, pieces_of, samples_of
from gric_ray.results.export.selection import Selection
from gric_ray.results.export.survey import Survey

_METADATA = pa.schema({"file_name": pa.string(), "label": pa.string(), "masks_file_names": pa.list_(pa.string())})


def write_class_folders(survey: Survey, destination: Destination, parallel_map: ParallelMap) -> Tally:
    selection, total, schema = survey.selection, Tally(), _metadata_schema(survey)
    copy = partial(_copy, selection, destination, schema is not None)
    with ExitStack() as stack:
        writers: dict[str, pq.ParquetWriter] = {}
        for tally, rows in parallel_map(copy, pieces_of(selection)):
            total.add(tally)
            for part in pc.unique(rows["part"]).to_pylist():
                if part not in writers:
                    file = stack.enter_context(files.writing(destination.url(part, "metadata.parquet")))
                    writers[part] = stack.enter_context(pq.ParquetWriter(file, schema))
                writers[part].write_table(rows.filter(pc.equal(rows["part"], part)).select(writers[part].schema.names))
    return total


def _metadata_schema(survey: Survey) -> pa.Schema | None:
    """Return the columns of metadata.parquet, if the copy needs one.

    Without it, Hugging Face's imagefolder would take a mask for an image, and a subfolder for a class.
    """
    selection = survey.selection
    if any(result.record.masks for result in selection.sets):
        return _METADATA
    has_subfolders = not selection.is_split and any(counts.has_subfolders for counts in survey.sets.values())
    return _METADATA.remove(2) if has_subfolders else None


def _copy(selection: Selection, destination: Destination, has_metadata: bool, piece: Piece) -> tuple[Tally, pa.Table]:
    """Copy one piece's images. If the copy has metadata, this also returns their rows of it."""
    images, samples = selection.set_named(piece.set).images, samples_of(selection, piece)
    tally, rows = Tally(), []

    def names(sample: Sample, data: bytes = b"") -> list[str]:
        image = _place(selection, sample, data, is_own_file=images.has_own_files and not sample.item.box)
        return [image, *_mask_names(sample, image)]

    def count(sample: Sample, data: bytes = b"") -> None:
        tally.copied += 1
        if has_metadata:
            image, *masks = names(sample, data)
            rows.append(dict(zip(_METADATA.names, (image, sample.label, masks), strict=True), part=sample.part))

    def urls(sample: Sample, data: bytes = b"") -> list[str]:
        return [destination.url(sample.part, name) for name in names(sample, data)]

    def contents() -> Iterator[tuple[str, bytes]]:
        for sample, image, masks in load(images, missing, tally):
            count(sample, image)
            yield from zip(urls(sample, image), (image, *masks), strict=True)

    missing = destination.lacking(samples, urls)
    missing_ids = {sample.item.id for sample in missing}
    for sample in (sample for sample in samples if sample.item.id not in missing_ids):
        count(sample)
    destination.write_all(contents())
    return tally, pa.Table.from_pylist(rows, _METADATA.append(pa.field("part", pa.string()))).sort_by("file_name")


def _place(selection: Selection, sample: Sample, data: bytes, *, is_own_file: bool) -> str:
    """Return an image's path in its part of the copy.

    A file that stays in its class folder keeps its path. Any other gets a hash of its id, so that no two collide.
    """
    id_, steps = sample.item.id, sample.item.id.split("/")
    stays = is_own_file and is_safe_path(id_) and sample.label == (steps[0] if steps[1:] else None)
    # A subfolder such as cat/test/ would pass for a split, or for the class.
    if stays and not (selection.is_pooled or (selection.is_split and steps[2:])):
        return id_
    name = hashed_name(sample.name, id_, *[sample.set] * selection.is_pooled, data=data)
    return f"{safe_folder(sample.label)}/{name}" if sample.label else name


def _mask_names(sample: Sample, image: str) -> list[str]:
    """Name an image's masks x_mask.png, x_mask_1.png and so on."""
    suffixes = (posixpath.splitext(mask.id)[1] for mask in sample.masks)
    return [f"{stem_of(image)}_mask{f'_{n}' * bool(n)}{suffix}" for n, suffix in enumerate(suffixes)]
