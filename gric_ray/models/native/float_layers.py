"""Puts some layers of an int8 tower back in fp32. A layer is a block's attention or MLP, named as in `3.mlp`."""

from collections.abc import Iterable, Mapping

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.models.native.layers import ROTATION, Affine, Transformer

FIRST_MLP = "0.mlp"  # never quantised: see `quantisation.py`
# For each kind of layer: its norm, the linear layers that read the norm, and the one that adds to the residual stream.
_PARTS = {"attention": ("attention_norm", ("query", "key", "value"), "out"), "mlp": ("mlp_norm", ("up",), "down")}


def layers_of(tower: Transformer) -> list[str]:
    return [f"{at}.{kind}" for at in range(len(tower.blocks)) for kind in _PARTS]


def with_float_layers(quantised: Mapping[str, Array], tower: Transformer, layers: Iterable[str]) -> dict[str, Array]:
    """Replace the int8 weights of some layers by the tower's own, multiplied by the residual stream's rotation."""
    weights, rotation = dict(quantised), quantised[ROTATION]
    for at, kind in (layer.split(".") for layer in layers):
        block, (norm, readers, writer) = vars(tower.blocks[int(at)]), _PARTS[kind]
        floats = {norm: Affine(np.ones_like(rotation[0]), np.zeros_like(rotation[0]))}
        floats[writer] = Affine(rotation.T @ block[writer].weight, block[writer].bias @ rotation)
        for name in readers:
            folded = block[name].after(block[norm])
            floats[name] = Affine(folded.weight @ rotation, folded.bias)
        for name, affine in floats.items():
            weights |= {f"{at}.{name}.weight": affine.weight, f"{at}.{name}.bias": affine.bias}
            weights.pop(f"{at}.{name}.scale", None)
    return weights
