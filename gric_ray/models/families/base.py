"""The interface that every kind of checkpoint implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.detection.fitting.priors import Head

TextTower = Callable[[list[str]], torch.Tensor]


@dataclass(frozen=True)
class ModelProperties:
    """The properties read from a checkpoint. `describe` caches them, and builds a `Model` from them."""

    preprocessing: Preprocessing
    dimensions: int
    logit_scale: float | None = None
    head: Head | None = None
    labels: tuple[str, ...] = ()
    has_patches: bool = True


class Family(ABC):
    """Loads one kind of checkpoint from a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @staticmethod
    @abstractmethod
    def can_load(folder: Path) -> bool:
        """Tell whether the folder holds a checkpoint of this kind."""

    @abstractmethod
    def properties(self) -> ModelProperties:
        """Read the model's preprocessing, embedding size and head."""

    @abstractmethod
    def vision_tower(self) -> torch.nn.Module:
        """Load the fp32 module that maps normalised (n, 3, height, width) pixels to (n, d) embeddings."""

    def patch_tower(self) -> torch.nn.Module:
        """Load the fp32 module that maps the same pixels to (n, rows, columns, d) patch features."""
        raise NotImplementedError(f"{type(self).__name__} gives no patch features")

    def tokenizer(self) -> Callable[[list[str]], torch.Tensor]:
        """Load the function that maps texts to token ids."""
        raise NotImplementedError(f"{type(self).__name__} has no tokenizer of its own")

    def text_tower(self, device: torch.device) -> TextTower:
        """Load the function that maps texts to (n, d) embeddings."""
        raise NotImplementedError(f"{type(self).__name__} has no text tower")
