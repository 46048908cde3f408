"""Memory-maps a checkpoint's safetensors files, so that weights are read without being copied.

The format is parsed here because the safetensors library's NumPy loader copies every tensor, which would be most of an
encoder's start-up time, and cannot read bf16. Its torch loader would need the slow import of torch.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.models.native.layers import Affine

_TYPES = {"F32": "<f4", "F16": "<f2", "F64": "<f8", "BF16": "<u2"}


@dataclass(frozen=True)
class Weights:
    """Looks up mapped weights whose names start with `prefix`."""

    tensors: dict[str, Callable[[], Array]]
    prefix: str = ""

    def __call__(self, name: str) -> Array:
        return self.tensors[self.prefix + name]()

    def affine(self, name: str) -> Affine:
        return Affine(self(f"{name}.weight"), self(f"{name}.bias"))


def map_weights(folder: Path) -> dict[str, Callable[[], Array]]:
    """Return, by name, a function that gives each weight in fp32.

    It reads the same files as transformers does: model.safetensors, or else the shards in its index.
    """
    names, index = {"model.safetensors"}, folder / "model.safetensors.index.json"
    if index.exists() and not (folder / "model.safetensors").exists():
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    found: dict[str, Callable[[], Array]] = {}
    for path in (path for path in folder.glob("*.safetensors") if path.name in names):
        file = np.asarray(np.memmap(path, np.uint8, "c"))  # a write would stay in this process
        start = 8 + int.from_bytes(file[:8].tobytes(), "little")
        for name, entry in json.loads(file[8:start].tobytes()).items():
            if name != "__metadata__" and entry["dtype"] in _TYPES:
                found[name] = partial(
                    _weight, file[start:][slice(*entry["data_offsets"])], entry["dtype"], entry["shape"]
                )
    return found


def _weight(data: Array, kind: str, shape: list[int]) -> Array:
    values = data.view(_TYPES[kind]).reshape(shape)
    if kind == "BF16":  # the upper half of an fp32
        return (values.astype(np.uint32) << 16).view(np.float32)
    return np.require(values, np.float32, "A")
