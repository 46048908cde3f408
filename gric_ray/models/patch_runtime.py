"""Extracts patch features for detectors such as `patch_knn`. Always in fp32, so that a fit suits every machine."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.methods.base import PatchMethod
from gric_ray.models.checkpoints import checkpoint_of
from gric_ray.models.devices import to_device
from gric_ray.models.encoder import Encoder
from gric_ray.models.native import dinov2
from gric_ray.models.native.start import start_native

Patches = Callable[[Sequence[Array]], Array]  # maps images to (n, rows, columns, d) features


class PatchEncoder:
    """Runs a model to get a feature vector for each patch of an image."""

    def __init__(self, encoder: Encoder) -> None:
        is_native = not encoder.on_gpu and dinov2.is_supported(checkpoint_of(encoder.spec).folder)
        self._patches = _native_patches(encoder) if is_native else _torch_patches(encoder)
        self.batch_size = 32 if encoder.on_gpu else 2

    def __call__(self, images: Sequence[Array]) -> Array:
        """Return (n, rows, columns, d) features of unit length."""
        patches = self._patches(images)
        return np.asarray(patches / np.maximum(np.linalg.norm(patches, axis=-1, keepdims=True), 1e-12))


class PatchRuntime(PatchEncoder):
    """Maps images to the outputs of a patch method, which start with their scores."""

    def __init__(self, encoder: Encoder, method: PatchMethod) -> None:
        super().__init__(encoder)
        self._method = method

    def __call__(self, images: Sequence[Array]) -> Array:
        return np.array([self._method.measure(patches) for patches in super().__call__(images)], np.float32)


def _native_patches(encoder: Encoder) -> Patches:
    spec = replace(encoder.spec, precision="fp32")
    tower = dinov2.read_tower(checkpoint_of(spec).folder, spec.preprocessing.crop)
    runtime = start_native(tower.for_patches(), spec, encoder.threads)
    return lambda images: runtime(images).reshape(len(images), *runtime.grid, -1)


def _torch_patches(encoder: Encoder) -> Patches:
    import torch

    from gric_ray.models.backends.tower import Tower
    from gric_ray.models.families import family_of

    device, spec = encoder.claim_device(), encoder.spec
    tower = to_device(Tower(family_of(checkpoint_of(spec).folder).patch_tower(), spec.preprocessing), device)
    return torch.inference_mode()(lambda images: tower(torch.from_numpy(np.stack(images)).to(device)).cpu().numpy())
