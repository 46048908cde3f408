"""What an annotation file says of one image, in any format, and the interface of a data set's annotations."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gric_ray.data.boxes import Canvas, Corners, ImageSize, LabelledBox
from gric_ray.data.decoding.sizes import HEADER_BYTES, size_in_header, size_of
from gric_ray.data.sources.base import read_bytes
from gric_ray.data.sources.walk import File
from gric_ray.settings import Settings

_MAX_SHARE = 2  # a box with a larger number is in pixels; a smaller one may be a share that overshoots


class Entry(NamedTuple):
    """One image's annotations in one file. The corners of its `boxes` are in that file's own coordinates."""

    url: str
    boxes: Sequence[LabelledBox] = ()
    in_pixels: bool = True
    size: tuple[float, float] | None = None  # the image's width and height, if the file states them
    label: str | None = None  # of the whole image
    cells: str | None = None  # the image's other metadata, as JSON
    name: str = ""  # the image's path as a table spells it, normalised
    scope: str = ""  # the folder that holds the images of that table
    split: str | None = None
    position: int = 0  # among that table's images
    has_corner_boxes: bool = False  # whether the table gives right and bottom in the place of width and height


class NormalisedEntry(NamedTuple):
    """An entry with its boxes as shares of the upright image, and the `canvas` that converts them back."""

    entry: Entry
    canvas: Canvas
    boxes: list[LabelledBox]
    start: int  # where its boxes start among all of the image's


@dataclass(frozen=True)
class ProblemCount:
    """Counts the cases of one problem, and remembers the first for a note."""

    count: int = 0
    example: str | None = None

    @classmethod
    def of(cls, names: Sequence[str]) -> "ProblemCount":
        return cls(len(names), names[0] if names else None)

    def __add__(self, other: "ProblemCount") -> "ProblemCount":
        return ProblemCount(self.count + other.count, self.example or other.example)


@dataclass
class AnnotationCounts:
    """How the annotations matched some of a source's images. The counts of all its images add up."""

    boxes: int = 0
    matched: set[tuple[str, int]] = field(default_factory=set)  # the URL and position of each table entry in use
    undrawn: ProblemCount = ProblemCount()
    ambiguous: ProblemCount = ProblemCount()
    orphans: ProblemCount = ProblemCount()  # label files that have no image
    unreadable: ProblemCount = ProblemCount()

    def add(self, other: "AnnotationCounts") -> None:
        self.boxes += other.boxes
        self.matched |= other.matched
        self.undrawn += other.undrawn
        self.ambiguous += other.ambiguous
        self.orphans += other.orphans
        self.unreadable += other.unreadable


class AmbiguousError(ValueError):
    """An image's name fits several entries equally well, or an entry fits several images."""


class Annotations(ABC):
    """The annotations of a folder of images. They lie in `base`, and `inner` is the images' folder relative to that."""

    base: str
    inner: str

    @property
    def has_labels(self) -> bool:
        """Whether they give the labels, rather than class folders."""
        return True

    @property
    def has_boxes(self) -> bool:
        return True

    @property
    def class_names(self) -> list[str]:
        """The classes that they declare, in their own order."""
        return []

    @abstractmethod
    def entries_of(self, images: Sequence[File]) -> Iterator[list[Entry] | ValueError]:
        """Yield each image's entries, or the error that says why they cannot be had."""

    @abstractmethod
    def new_entry(self, image: File) -> Entry:
        """Return an empty entry for an image that has none. In a table, its position is the first free one."""

    @abstractmethod
    def describe(self) -> Iterator[str]:
        """Yield, for each thing that is read, the words that end "The source is read with"."""


def number_in(value: Any) -> float:
    """Read a coordinate, which may be text with a decimal comma. Raises ValueError unless it is finite."""
    number = float(value.replace(",", ".") if isinstance(value, str) else value)
    if not math.isfinite(number):
        raise ValueError(f"{value} is not a coordinate")
    return number


def stated_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Read an image's size from its annotation. Many tools leave it out, or write 0."""
    try:
        size = number_in(width), number_in(height)
    except (TypeError, ValueError):
        return None
    return size if min(size) > 0 else None


def main_label(entries: Sequence[Entry]) -> str | None:
    """Return the image's own label, else the class whose boxes cover the largest area. Crowds count only if alone."""
    if own := next(filter(None, (entry.label for entry in entries)), None):
        return own
    boxes, areas = [box for entry in entries for box in entry.boxes if box.label is not None], dict[str | None, float]()
    for box in [box for box in boxes if not box.is_crowd] or boxes:
        areas[box.label] = areas.get(box.label, 0) + box.area
    return max(areas, key=areas.__getitem__, default=None)


def normalise_boxes(entries: Sequence[Entry], image: File) -> list[NormalisedEntry]:
    """Convert the entries' boxes to shares of the upright image. This reads the image's header where it is needed."""
    needs_size = any(entry.in_pixels or any(map(_is_in_pixels, entry.boxes)) for entry in entries)
    size, placed = size_of_file(image) if needs_size else None, list[NormalisedEntry]()
    for entry in entries:
        canvas = Canvas.of_pixels(entry.size, size) if entry.in_pixels else Canvas()
        boxes = [
            box._replace(corners=box.corners and canvas.to_shares(box.corners), rescaled=_rescaled(box, entry, size))
            for box in entry.boxes
        ]
        # Where two files give the same boxes, as train.json and trainval.json do, those are not doubled.
        repeated = (one.start for one in placed if one.entry.url != entry.url and one.boxes == boxes)
        placed.append(NormalisedEntry(entry, canvas, boxes, next(repeated, len(boxes_of(placed)))))
    return placed


def boxes_of(entries: Sequence[NormalisedEntry]) -> list[LabelledBox]:
    """Return all of an image's boxes."""
    return list({at: box for one in entries for at, box in enumerate(one.boxes, one.start)}.values())


def _is_in_pixels(box: LabelledBox) -> bool:
    return max(box.corners or [0]) > _MAX_SHARE


def _rescaled(box: LabelledBox, entry: Entry, size: ImageSize | None) -> Corners | None:
    """Read a box in the other unit, if it makes no sense in the file's own and lies inside the image in that one."""
    if box.corners is None or not box.area:
        return None
    (left, top, right, bottom), pixels = box.corners, Canvas.of_pixels(entry.size, size)
    if entry.has_corner_boxes:
        shares = pixels.to_shares((left, top, right - left, bottom - top))
    elif entry.in_pixels != _is_in_pixels(box) and box.area != 1:  # the top left pixel is a box of its own
        shares = box.corners if entry.in_pixels else pixels.to_shares(box.corners)
    else:
        return None
    return LabelledBox(None, shares).visible if min(shares) > -0.1 and max(shares) < 1.1 else None


def size_of_file(image: File) -> ImageSize | None:
    """Read an image's size, or return None if it is unreadable."""
    if image.problem or image.size > Settings.max_bytes:
        return None
    start = read_bytes(os.fsencode(image.url), 0, min(HEADER_BYTES, image.size))
    if isinstance(start, bytes) and (size := size_in_header(start)):
        return size
    data = read_bytes(os.fsencode(image.url), 0, image.size)
    return size_of(data) if isinstance(data, bytes) else None
