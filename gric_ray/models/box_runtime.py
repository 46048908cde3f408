"""Prepares a model for a box audit, in which one forward pass gives an image's embedding and its patch features."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gric_ray.data.embeddings.patches import pack
from gric_ray.data.rows import Array
from gric_ray.errors import InputError
from gric_ray.models.checkpoints import checkpoint_of, read_config
from gric_ray.models.encoder import Encoder, Fp32Fallback, Runtime
from gric_ray.models.model import Model
from gric_ray.models.native import dinov2
from gric_ray.models.native.start import start_native

_PATCHES_ALONG_A_SIDE = 24


def for_boxes(model: Model, resolution: int | None) -> Model:
    """Make a model see each image whole, stretched to a square. DINOv2 takes any `resolution`."""
    spec = model.spec
    if not model.has_patches:
        raise InputError(f"--boxes needs a model that gives a fixed grid of patches, and {spec.model} does not")
    config, side = read_config(checkpoint_of(spec).folder / "config.json"), max(spec.preprocessing.crop)
    if str(config.get("model_type")).startswith("dinov2"):
        patch = config.get("patch_size", 14)
        side = patch * (max(round(resolution / patch), 1) if resolution else _PATCHES_ALONG_A_SIDE)
    elif resolution not in (None, side):
        raise InputError(f"--box-resolution needs DINOv2; {spec.model} takes only images of {side} pixels")
    preprocessing = replace(spec.preprocessing, size=(side, side), shortest_edge=None, crop=(side, side))
    return replace(model, spec=replace(spec, preprocessing=preprocessing, for_boxes=True))


class BoxRuntime:
    """Maps each image to one vector: its embedding, its patch features, and last the length of one patch's."""

    def __init__(self, encoder: Encoder) -> None:
        self._dimensions, folder = encoder.spec.dimensions, checkpoint_of(encoder.spec).folder
        runtime = _native(encoder) if not encoder.on_gpu and dinov2.is_supported(folder) else _torch(encoder)
        if encoder.spec.precision == "fp16":
            exact = replace(encoder, spec=replace(encoder.spec, precision="fp32"))
            runtime = Fp32Fallback(runtime, lambda: BoxRuntime(exact))
        self._runtime, self.batch_size = runtime, runtime.batch_size

    def __call__(self, images: Sequence[Array]) -> Array:
        return self._runtime(images)

    def split(self, vector: Array) -> tuple[Array, bytes]:
        """Return an image's embedding, and its patch features packed for storage."""
        return vector[: self._dimensions].copy(), pack(vector[self._dimensions : -1].reshape(-1, int(vector[-1])))


class _Flattened:
    """Turns (n, 1 + patches, d) tokens, which start with the class token, into a `BoxRuntime`'s vectors."""

    batch_size = 8

    def __init__(self, tokens_of: Callable[[Sequence[Array]], Array]) -> None:
        self._tokens_of = tokens_of

    def __call__(self, images: Sequence[Array]) -> Array:
        tokens = self._tokens_of(images)
        return np.hstack(
            [tokens.reshape(len(tokens), -1), np.full((len(tokens), 1), tokens.shape[2])], dtype=np.float32
        )


def _native(encoder: Encoder) -> Runtime:
    tower = dinov2.read_tower(checkpoint_of(encoder.spec).folder, encoder.spec.preprocessing.crop)
    return _Flattened(start_native(tower.for_patches(with_class_token=True), encoder.spec, encoder.threads))


def _torch(encoder: Encoder) -> Runtime:
    from gric_ray.models.backends.torch_runtime import TorchRuntime
    from gric_ray.models.backends.tower import Tower
    from gric_ray.models.families import family_of
    from gric_ray.models.families.pretrained import WithPatches

    family, spec = family_of(checkpoint_of(encoder.spec).folder), encoder.spec
    tower = Tower(WithPatches(family.vision_tower()), spec.preprocessing)
    return TorchRuntime(tower, encoder.claim_device(), spec.precision, encoder.batch_size if encoder.on_gpu else 4)
