"""Extracts patch features for detectors such as `patch_knn`. Always in fp32, so that a fit suits every machine."""

from collections.abc import Sequence

import numpy as np
import torch

from gric_ray.data.rows import Array
from gric_ray.detection.methods.base import PatchMethod
from gric_ray.models.backends.tower import Tower
from gric_ray.models.checkpoints import checkpoint_of
from gric_ray.models.devices import to_device
from gric_ray.models.encoder import Encoder
from gric_ray.models.families import family_of


class PatchEncoder:
    """Runs a model to get a feature vector for each patch of an image."""

    def __init__(self, encoder: Encoder) -> None:
        self._device, spec = encoder.claim_device(), encoder.spec
        tower = Tower(family_of(checkpoint_of(spec).folder).patch_tower(), spec.preprocessing)
        self._tower = to_device(tower, self._device)
        self.batch_size = 2 if self._device.type == "cpu" else 32

    def __call__(self, images: Sequence[Array]) -> Array:
        """Return (n, rows, columns, d) features of unit length."""
        with torch.inference_mode():
            patches = self._tower(torch.from_numpy(np.stack(images)).to(self._device))
            return torch.nn.functional.normalize(patches, dim=-1).cpu().numpy()


class PatchRuntime(PatchEncoder):
    """Maps images to the outputs of a patch method, which start with their scores."""

    def __init__(self, encoder: Encoder, method: PatchMethod) -> None:
        super().__init__(encoder)
        self._method = method

    def __call__(self, images: Sequence[Array]) -> Array:
        return np.array([self._method.measure(patches) for patches in super().__call__(images)], np.float32)
