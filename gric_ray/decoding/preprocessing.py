"""The size and scale of the pixels that a model expects."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Resize to `size`, or to `shortest_edge` keeping the shape; cut out the centre; normalise."""

    size: tuple[int, int] | None = None  # height, width
    shortest_edge: int | None = None
    crop: tuple[int, int]
    rounds_crop: bool = False  # torchvision rounds the crop's corner where transformers floors it
    resample: int  # a Pillow filter
    mean: tuple[float, ...]  # in grey levels, 0 to 255
    std: tuple[float, ...]

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in record.items()}
        return cls(**fields)

    @property
    def side(self) -> int:
        return self.shortest_edge or max(self.size or self.crop)

    def resized(self, height: int, width: int) -> tuple[int, int]:
        if self.shortest_edge is None:
            return self.size or self.crop
        longest = int(self.shortest_edge * max(height, width) / min(height, width))
        return (longest, self.shortest_edge) if width <= height else (self.shortest_edge, longest)

    def crop_corner(self, height: int, width: int) -> tuple[int, int]:
        top, left = (height - self.crop[0]) / 2, (width - self.crop[1]) / 2
        return (round(top), round(left)) if self.rounds_crop else (int(top), int(left))
