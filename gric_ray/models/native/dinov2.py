"""Reads DINOv2 from a transformers checkpoint. Its variants with registers or a gated MLP are left to transformers."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.models.checkpoints import read_config
from gric_ray.models.native.layers import GELU, Affine, Block, Shape, Stem, TokenPool, Transformer
from gric_ray.models.native.weights import Weights, map_weights

_DEFAULTS = {"hidden_act": GELU, "layer_norm_eps": 1e-6, "num_attention_heads": 12, "num_hidden_layers": 12}
# A classifier puts a prefix before these, and the other variants lack one of them.
_REQUIRED = ("embeddings.cls_token", "encoder.layer.0.attention.attention.query.bias", "encoder.layer.0.mlp.fc1.weight")
_CUBIC_SLOPE = -0.75  # of torch's bicubic kernel


def is_supported(folder: Path) -> bool:
    config = _config(folder)
    is_plain = config.get("model_type") == "dinov2" and config["hidden_act"] == GELU
    return is_plain and map_weights(folder).keys() >= set(_REQUIRED)


def read_tower(folder: Path, size: tuple[int, int]) -> Transformer:
    """Load the model for images of this height and width."""
    config, weights = _config(folder), Weights(map_weights(folder))
    patches, last_norm = weights.affine("embeddings.patch_embeddings.projection"), weights.affine("layernorm")
    trained = weights("embeddings.position_embeddings")[0]
    grid = _resized(trained[1:], *(length // side for length, side in zip(size, patches.weight.shape[2:], strict=True)))
    positions = np.concatenate([trained[:1] + weights("embeddings.cls_token")[0], grid + patches.bias])
    return Transformer(
        Shape(config["num_attention_heads"], config["layer_norm_eps"], GELU, pooled=0),
        Stem(patches.weight.transpose(0, 2, 3, 1).reshape(len(patches.bias), -1), positions),
        tuple(_block(Weights(weights.tensors, f"encoder.layer.{at}.")) for at in range(config["num_hidden_layers"])),
        TokenPool(Affine(np.diag(last_norm.weight), last_norm.bias)),
    )


def _config(folder: Path) -> dict[str, Any]:
    return _DEFAULTS | read_config(folder / "config.json")


def _block(weights: Weights) -> Block:
    """Read a block, with each of its two LayerScale gains folded into the layer before it."""

    def scaled(name: str, by: str) -> Affine:
        layer, gain = weights.affine(name), weights(f"{by}.lambda1")
        return Affine(layer.weight * gain[:, None], layer.bias * gain)

    query, key, value = (weights.affine(f"attention.attention.{name}") for name in ("query", "key", "value"))
    out, down = scaled("attention.output.dense", "layer_scale1"), scaled("mlp.fc2", "layer_scale2")
    attention_norm, mlp_norm, up = map(weights.affine, ("norm1", "norm2", "mlp.fc1"))
    return Block(attention_norm, query, key, value, out, mlp_norm, up, down)


def _resized(positions: Array, rows: int, columns: int) -> Array:
    """Resize a square grid of position embeddings as transformers does. This spares an encoder the import of torch."""
    side = math.isqrt(len(positions))
    tall = (_bicubic(side, rows) @ positions.reshape(side, -1)).reshape(rows, side, -1)
    return np.asarray((_bicubic(side, columns) @ tall).reshape(rows * columns, -1))


def _bicubic(old: int, new: int) -> Array:
    """Build the (new, old) matrix of torch's bicubic interpolation, which repeats the values at the edges."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(np.int64) + np.arange(-1, 3)
    x, a = np.abs(taps - centres), _CUBIC_SLOPE
    kernel = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))
    return np.asarray((kernel[:, :, None] * np.eye(old)[taps.clip(0, old - 1)]).sum(axis=1), np.float32)
