"""Cuts the audited sets into pieces for the box stage. A piece has some images' boxes, and points to their patches."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.boxes.geometry import geometric_faults, usable_corners
from gric_ray.auditing.boxes.patch_maps import AnnotatedImage
from gric_ray.auditing.boxes.ridge import FOLDS
from gric_ray.data.boxes import BOXES_COLUMN, Corners, LabelledBox, boxes_from
from gric_ray.data.embeddings.patches import PATCHES_COLUMN, file_of, read_patches
from gric_ray.data.rows import Batch, hash_ids
from gric_ray.data.sources.base import LISTING
from gric_ray.data.sources.walk import file_info
from gric_ray.engine.stages.partitions import Partition
from gric_ray.io import tables
from gric_ray.results.layout import FolderLayout

PATCH_FILE_SIZE = "patch_file_size"  # null where the file is missing

_PIECE_IMAGES = 256


@dataclass(frozen=True)
class Piece:
    """Some images of one set, whose table is in the work folder."""

    layout: FolderLayout
    set_name: str
    key: tuple[int, int]
    lacks_patches: bool

    def url(self, what: str = "images") -> str:
        return tables.part_url(self.layout.work, ["boxes", what, self.key])

    def read(self) -> pa.Table:
        return tables.read_table(self.url())

    def annotated(self, rows: pa.Table, classes: Mapping[str, int]) -> Iterator[tuple[AnnotatedImage, list[int]]]:
        """Load some of this piece's images, one at a time. Each comes with the numbers of its usable boxes."""
        patches = read_patches(self.layout.patches, rows[PATCHES_COLUMN].to_pylist(), rows[PATCH_FILE_SIZE].to_pylist())
        for cells, draw, tokens in zip(rows[BOXES_COLUMN], rows["draw"].to_pylist(), patches, strict=True):
            boxes = boxes_from(cells.as_py())
            usable, crowds = _usable(boxes), [box.visible for box in boxes if box.is_crowd and box.visible]
            numbers = np.array([classes[boxes[at].label or ""] for at in usable], np.int64)
            corners = np.reshape(list(usable.values()), (-1, 4))
            image = AnnotatedImage(tokens, corners, numbers, np.reshape(crowds, (-1, 4)), draw % FOLDS, draw)
            yield image, [at + 1 for at in usable]


@dataclass
class BoxSurvey:
    """Counts the usable boxes of some pieces, by class."""

    pieces: list[Piece] = field(default_factory=list)
    boxes: Counter[str] = field(default_factory=Counter)
    images: Counter[str] = field(default_factory=Counter)
    annotated_images: int = 0
    images_with_boxes: int = 0
    log_area: float = 0

    def add(self, other: "BoxSurvey") -> "BoxSurvey":
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)
        return self

    @property
    def classes(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(sorted(self.boxes))}


def cut_into_pieces(layout: FolderLayout, seed: int, partition: Partition) -> BoxSurvey:
    """Write the pieces of one partition whose whole images have been judged."""
    embeddings, listed = replace(partition.embeddings, columns=(PATCHES_COLUMN,)), partition.columns.listed
    stored = Batch.concatenate([batch for batch, _ in embeddings.read(features=False)])
    assert listed
    assert stored.columns is not None
    findings = tables.read_table(layout.findings_file(partition.set_name, embeddings), ["id", "scene_group"])
    size_of = functools.cache(lambda name: (file_info(f"{layout.patches}/{name}") or {}).get("size"))
    survey, ids = BoxSurvey(), pa.array(stored.ids, pa.string())
    for shard in sorted(filter(None, {tables.shard_of(part.url) for part in embeddings.parts})):
        listing = listed.listings.load(shard).items.select([*LISTING.names, BOXES_COLUMN])
        listing = listing.filter(pc.is_in(listing["id"], findings["id"].combine_chunks()))
        for start in range(0, len(listing), _PIECE_IMAGES):
            rows = listing.slice(start, _PIECE_IMAGES)
            pointers = stored.columns[PATCHES_COLUMN].take(pc.index_in(rows["id"], ids)).cast(pa.string())
            sizes = pa.array((pointer and size_of(file_of(pointer)) for pointer in pointers.to_pylist()), pa.int64())
            scenes = findings["scene_group"].take(pc.index_in(rows["id"], findings["id"].combine_chunks()))
            # Copies share a fold, or a head would judge one by the mistakes of the other.
            draws = hash_ids(f"{seed} {name}" for name in pc.coalesce(scenes, rows["id"]).to_pylist())
            for name, column in {PATCHES_COLUMN: pointers, PATCH_FILE_SIZE: sizes, "draw": pa.array(draws)}.items():
                rows = rows.append_column(name, column)
            piece = Piece(layout, partition.set_name, (partition.number, len(survey.pieces)), bool(sizes.null_count))
            tables.write_table(piece.url(), rows)
            survey.add(_survey(piece, rows[BOXES_COLUMN]))
    return survey


def _survey(piece: Piece, column: pa.ChunkedArray) -> BoxSurvey:
    survey = BoxSurvey([piece], annotated_images=len(column) - column.null_count)
    for boxes in (boxes_from(cells.as_py()) for cells in column):
        usable = [LabelledBox(boxes[at].label or "", corners) for at, corners in _usable(boxes).items()]
        survey.boxes.update(box.label or "" for box in usable)
        survey.images.update({box.label or "" for box in usable})
        survey.images_with_boxes += bool(usable)
        survey.log_area += float(np.log([box.area for box in usable]).sum())
    return survey


def _usable(boxes: Sequence[LabelledBox]) -> dict[int, Corners]:
    """Return the corners of the boxes that can be judged by their pixels, by their index."""
    found = (usable_corners(box, fault) for box, fault in zip(boxes, geometric_faults(boxes), strict=True))
    return {at: corners for at, corners in enumerate(found) if corners and not boxes[at].is_crowd}
