"""What the rest of the program needs from a kind of checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.detection.fitting.priors import Head

TextTower = Callable[[list[str]], torch.Tensor]


@dataclass(frozen=True)
class Traits:
    """What a checkpoint says of itself. `describe` caches it, and makes a `Model` of it."""

    preprocessing: Preprocessing
    dimensions: int
    logit_scale: float | None = None
    head: Head | None = None
    labels: tuple[str, ...] = ()
    has_patches: bool = True


class Family(ABC):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @staticmethod
    @abstractmethod
    def reads(folder: Path) -> bool: ...

    @abstractmethod
    def traits(self) -> Traits: ...

    @abstractmethod
    def vision_tower(self) -> torch.nn.Module:
        """In fp32: normalised (n, 3, height, width) pixels to (n, d) embeddings."""

    def patch_tower(self) -> torch.nn.Module:
        """Like the vision tower, to (n, rows, columns, d) features."""
        raise NotImplementedError(f"{type(self).__name__} gives no patch features")

    def tokenizer(self) -> Callable[[list[str]], torch.Tensor]:
        raise NotImplementedError(f"{type(self).__name__} has no tokenizer of its own")

    def text_tower(self, device: torch.device) -> TextTower:
        raise NotImplementedError(f"{type(self).__name__} has no text tower")
