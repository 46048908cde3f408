"""Describes the size and normalisation of the pixels that a model expects."""

import math
from dataclasses import dataclass
from typing import Any, Self

from gric_ray.io.serialisation import added_field

SHAPE_BASE = 100  # a patch grid's rows and columns are each packed as two uint8 digits in this base


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """A model's preprocessing: resize to `size` (or to `shortest_edge`, keeping the shape), centre-crop, normalise.

    With a `patch` size (NaFlex), an image keeps its aspect ratio in a grid with a limited number of patches. Each row
    of `crop` is then one patch, and the last row holds the grid's shape, so that all images are arrays of one size.
    """

    size: tuple[int, int] | None = None  # height, width
    shortest_edge: int | None = None
    crop: tuple[int, int]
    rounds_crop: bool = False  # torchvision rounds the crop's corner where transformers floors it
    resample: int  # a Pillow filter
    mean: tuple[float, ...]  # in grey levels, 0 to 255
    std: tuple[float, ...]
    patch: int | None = added_field(None)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in record.items()}
        return cls(**fields)

    @property
    def side(self) -> int:
        """The typical side of a resized image, which bounds how far a JPEG may be reduced in decoding."""
        if self.patch:
            return self.patch * math.isqrt(self.crop[0])
        return self.shortest_edge or max(self.size or self.crop)

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """Return the (height, width) that an image is resized to before cropping."""
        if self.patch:
            rows, columns = _largest_grid(height, width, self.crop[0] - 1)
            return rows * self.patch, columns * self.patch
        if self.shortest_edge is None:
            return self.size or self.crop
        longest = int(self.shortest_edge * max(height, width) / min(height, width))
        return (longest, self.shortest_edge) if width <= height else (self.shortest_edge, longest)

    def crop_corner(self, height: int, width: int) -> tuple[int, int]:
        """Return the (top, left) of the centre crop in a resized image."""
        top, left = (height - self.crop[0]) / 2, (width - self.crop[1]) / 2
        return (round(top), round(left)) if self.rounds_crop else (int(top), int(left))


def _largest_grid(height: int, width: int, max_patches: int) -> tuple[int, int]:
    """Find the largest (rows, columns) of at most `max_patches` patches in the image's shape, rounding each side up."""
    by_rows = ((n, -(-n * width // height)) for n in range(1, max_patches + 1))
    by_columns = ((-(-n * height // width), n) for n in range(1, max_patches + 1))
    return max(
        (grid for grid in (*by_rows, *by_columns) if math.prod(grid) <= max_patches), key=math.prod, default=(1, 1)
    )
