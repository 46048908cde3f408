"""Defines a labelled box, and converts between an annotation file's coordinates and shares of the upright image."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import pyarrow as pa

Corners = tuple[float, float, float, float]  # left, top, right and bottom

BOXES_COLUMN = "boxes"  # an optional column of a listing; null for an image that no annotation speaks of
CORNERS = pa.list_(pa.float64())
BOX_LIST = pa.list_(pa.struct({"label": pa.string(), "corners": CORNERS, "is_crowd": pa.bool_(), "rescaled": CORNERS}))

_INVERSE_ORIENTATION = {6: 8, 8: 6}


class LabelledBox(NamedTuple):
    """One annotated object. `corners` is None if it was never drawn, and may reach outside the image.

    If its numbers seem to be in the wrong unit, `rescaled` is where it lies when they are read in the other one.
    """

    label: str | None
    corners: Corners | None
    is_crowd: bool = False
    rescaled: Corners | None = None

    @property
    def area(self) -> float:
        left, top, right, bottom = self.corners or (0, 0, 0, 0)
        return max(right - left, 0) * max(bottom - top, 0)

    @property
    def visible(self) -> Corners | None:
        """The part that is inside the image, if there is one. The corners must be shares."""
        if self.corners is None or self.rescaled:
            return None
        left, top, right, bottom = (min(max(share, 0.0), 1.0) for share in self.corners)
        return (left, top, right, bottom) if left < right and top < bottom else None


def boxes_from(cells: Iterable[Mapping[str, Any]] | None) -> list[LabelledBox]:
    """Convert one value of a `BOX_LIST` column."""
    return [
        LabelledBox(**{key: tuple(value) if isinstance(value, list) else value for key, value in cell.items()})  # type: ignore[arg-type]
        for cell in cells or ()
    ]


def bounds_of(points: list[float]) -> Corners:
    """Return the box around some points, which are given as x, y, x, y and so on."""
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


class ImageSize(NamedTuple):
    """An image's size as it is stored, and its EXIF orientation."""

    width: int
    height: int
    orientation: int = 1

    @property
    def upright(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)


@dataclass(frozen=True)
class Canvas:
    """The coordinates in which an image was annotated. `orientation` is the EXIF turn that sets them upright."""

    width: float = 1
    height: float = 1
    orientation: int = 1

    @classmethod
    def of_pixels(cls, stated: tuple[float, float] | None, actual: ImageSize | None) -> Self:
        """Choose the canvas from the size that the annotation states and the size that the image has.

        The stated size holds if the image was only resized. If it lies the other way round, the annotation tool either
        ignored the image's EXIF turn or swapped the two numbers.
        """
        if actual is None or stated is None:
            return cls(*(stated or (actual.upright if actual else (1, 1))))
        width, height = actual.upright
        if (stated[0] - stated[1]) * (width - height) < 0:
            if actual.orientation > 4:
                return cls(*stated, actual.orientation)
            if stated == (height, width):
                return cls(width, height)
        return cls(*stated)

    def to_shares(self, corners: Corners) -> Corners:
        left, top, right, bottom = corners
        shares = left / self.width, top / self.height, right / self.width, bottom / self.height
        return _turned(shares, self.orientation)

    def from_shares(self, shares: Corners) -> Corners:
        left, top, right, bottom = _turned(shares, _INVERSE_ORIENTATION.get(self.orientation, self.orientation))
        return left * self.width, top * self.height, right * self.width, bottom * self.height


def _turned(shares: Corners, orientation: int) -> Corners:
    left, top, right, bottom = shares
    if orientation > 4:
        left, top, right, bottom = top, left, bottom, right
    if orientation in (6, 7):
        left, right = 1 - right, 1 - left
    if orientation in (7, 8):
        top, bottom = 1 - bottom, 1 - top
    return left, top, right, bottom
