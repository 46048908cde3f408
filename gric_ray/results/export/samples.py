"""Turns an export's rows into samples: each image with its label, its place in the source, and its masks."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from gric_ray.data.decoding.decode import Region, decode
from gric_ray.data.sources.base import ITEM, Contents, Item, UniqueNames
from gric_ray.data.sources.columns import PATH
from gric_ray.io import tables
from gric_ray.results.decisions import RELABEL
from gric_ray.results.export.names import safe_folder
from gric_ray.results.export.selection import SPLIT, LeftOut, Selection
from gric_ray.results.folder import ResultSet
from gric_ray.results.images import ImageSet
from gric_ray.settings import Settings

_MASKS_AHEAD = 512  # the masks of this many images are read at once, since they lie in another order


class Piece(NamedTuple):
    """One file of a set's scores or findings, which is the unit of an export's work."""

    set: str
    url: str


class Sample(NamedTuple):
    """An image to export. `part` is its folder in the copy: its split, its set, or "" if the copy has one part."""

    set: str
    part: str
    name: str  # of its file, as far as that is known
    label: str | None
    is_relabelled: bool
    item: Item
    masks: Sequence[Item]
    columns: dict[str, Any]  # the user's own


class Loaded(NamedTuple):
    """A sample with the bytes of its image and of its masks."""

    sample: Sample
    image: bytes
    masks: Sequence[bytes]


@dataclass
class Tally:
    """Counts the images that are in the copy, and by set those that could not be read."""

    copied: int = 0
    lost: Counter[str] = field(default_factory=Counter)
    first_lost: str | None = None
    old_table: str | None = None  # a table in an archive that was copied with all its rows

    def lose(self, sample: Sample, reason: object) -> None:
        self.lost[sample.set] += 1
        self.first_lost = self.first_lost or f"{sample.item.id} ({reason})"

    def add(self, other: "Tally") -> None:
        self.copied += other.copied
        self.lost += other.lost
        self.first_lost = self.first_lost or other.first_lost
        self.old_table = self.old_table or other.old_table


@dataclass(frozen=True)
class _OneFile(ResultSet):
    url: str

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        yield tables.read_table(self.url, columns)


def pieces_of(selection: Selection) -> list[Piece]:
    return [Piece(result.name, url) for result in selection.sets for url in tables.parts(result.folder)]


def rows_of(selection: Selection, piece: Piece, left_out: LeftOut | None = None) -> pa.Table:
    """Return the selected rows of one piece, and count the others in `left_out`."""
    result = selection.set_named(piece.set)
    one = _OneFile(result.part, result.name, result.record, result.images, result.folder, piece.url)
    return pa.concat_tables([selection.schema.empty_table(), *selection.rows(one, left_out)])


def parts_of(selection: Selection, rows: pa.Table) -> list[str]:
    """Return the part of the copy that each row goes to."""
    if selection.is_split:
        return [safe_folder(str(split)) for split in rows[SPLIT].to_pylist()]
    return rows["set"].to_pylist() if len(selection.sets) > 1 else [""] * len(rows)


def samples_of(selection: Selection, piece: Piece, *, with_masks: bool = True) -> list[Sample]:
    """Find the selected images of one piece in their source, without reading them."""
    result, table = selection.set_named(piece.set), rows_of(selection, piece)
    own, images = selection.own_columns, result.images
    rows = table.select(["id", "label", PATH, *{*own, "decision"} & {*table.column_names} - {PATH}]).to_pylist()
    unique = UniqueNames()  # a set of embeddings may give one id to several pictures
    rows = [row | {"id": unique(row["id"])} for row in rows]
    items = images.locate({row["id"]: row[PATH] for row in rows})
    masks = images.masks_of(items.values(), result.record.mask_rules) if with_masks and result.record.masks else {}
    samples = []
    for row, part in zip(rows, parts_of(selection, table), strict=True):
        item = items.get(row["id"]) or Item(row["id"], None, b"", 0, "", 0, 0, "its picture is not known")
        name = (item.id if images.listings else row[PATH]) + ".png" * bool(item.box)
        is_relabelled, columns = row.get("decision") == RELABEL, {column: row[column] for column in own}
        samples.append(
            Sample(piece.set, part, name, row["label"], is_relabelled, item, masks.get(item.id, ()), columns)
        )
    return samples


def load(images: ImageSet, samples: Iterable[Sample], tally: Tally) -> Iterator[Loaded]:
    """Read samples of one set, in the order in which they lie. Those that cannot be read are counted in `tally`."""
    ordered = sorted(samples, key=lambda sample: (sample.item.url, sample.item.position))
    ahead: dict[Item, Contents] = {}
    for at, (sample, (_, data)) in enumerate(zip(ordered, images.read(one.item for one in ordered), strict=True)):
        if at % _MASKS_AHEAD == 0:
            ahead = images.read_side_files(mask for one in ordered[at : at + _MASKS_AHEAD] for mask in one.masks)
        masks = [contents for mask in sample.masks if isinstance(contents := ahead[mask], bytes)]
        failures = [f"{mask.id}: {error}" for mask in sample.masks if not isinstance(error := ahead[mask], bytes)]
        if not isinstance(data, bytes):
            tally.lose(sample, data)
        elif failures:
            tally.lose(sample, failures[0])
        else:
            yield Loaded(sample, _cut_out(data, images) if isinstance(data, Region) else data, masks)


def to_table(selection: Selection, samples: Iterable[Sample]) -> pa.Table:
    """Pack samples into a table, in which they can be sorted on disk."""
    own = pa.struct([selection.schema.field(name) for name in selection.own_columns])
    types = (*[pa.string()] * 4, pa.bool_(), ITEM, pa.list_(ITEM), own)
    schema = pa.schema(zip(Sample._fields, types, strict=True))
    return pa.Table.from_pylist([sample._asdict() for sample in samples], schema)


def from_table(table: pa.Table) -> list[Sample]:
    return [
        Sample(**row | {"item": Item(**row["item"]), "masks": [Item(**mask) for mask in row["masks"]]})
        for row in table.select(Sample._fields).to_pylist()
    ]


def _cut_out(region: Region, images: ImageSet) -> bytes:
    png = io.BytesIO()
    decode(region, side=None, max_pixels=Settings.max_pixels, levels=images.levels).save(png, "PNG")
    return png.getvalue()
