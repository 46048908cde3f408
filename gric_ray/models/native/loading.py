"""Reads the towers of CLIP, SigLIP and DINOv2 from a transformers checkpoint. Any other is left to transformers."""

from pathlib import Path
from typing import Any

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.models.checkpoints import read_config
from gric_ray.models.native import dinov2
from gric_ray.models.native.layers import (
    GELU,
    QUICK_GELU,
    TANH_GELU,
    Affine,
    AttentionPool,
    Block,
    Shape,
    Stem,
    TokenPool,
    Transformer,
)
from gric_ray.models.native.weights import Weights, map_weights

VISION, TEXT = "vision", "text"

# A config.json leaves out the values that are its class's defaults.
_DEFAULTS = {
    "clip": {"hidden_act": QUICK_GELU, "layer_norm_eps": 1e-5, "num_attention_heads": 12, "num_hidden_layers": 12},
    "siglip": {"hidden_act": TANH_GELU, "layer_norm_eps": 1e-6, "num_attention_heads": 12, "num_hidden_layers": 12},
}
_ACTIVATIONS = {"clip": (QUICK_GELU, GELU, TANH_GELU), "siglip": (TANH_GELU,)}
_BLOCK = "layer_norm1 self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.out_proj layer_norm2 mlp.fc1 mlp.fc2"


def is_native(folder: Path) -> bool:
    """Tell whether this package can run a checkpoint's vision tower."""
    return dinov2.is_supported(folder) or _open(folder, VISION) is not None


def read_vision(folder: Path, size: tuple[int, int]) -> Transformer | None:
    """Load the vision tower for images of this height and width, or return None if it is not a native one.

    Its stem takes one row per patch, flattened as (height, width, colour), after a row of zeros for any class token.
    """
    if dinov2.is_supported(folder):
        return dinov2.read_tower(folder, size)
    if (opened := _open(folder, VISION)) is None:
        return None
    config, weights = opened
    is_clip = config["kind"] == "clip"
    shape = _shape(config, 0 if is_clip else None)
    kernel, last_norm = weights("embeddings.patch_embedding.weight"), weights.affine("post_layernorm")
    projection = kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1)
    positions, blocks = weights("embeddings.position_embedding.weight").copy(), _blocks(weights, config)
    if not is_clip:
        stem = Stem(projection, positions + weights("embeddings.patch_embedding.bias"))
        return Transformer(shape, stem, blocks, _attention_pool(weights, last_norm, shape.heads))
    positions[0] += weights("embeddings.class_embedding")
    stem = Stem(projection, positions, weights.affine("pre_layrnorm"))
    last = weights.tensors["visual_projection.weight"]()
    return Transformer(shape, stem, blocks, TokenPool(Affine(last, np.zeros_like(last[:, 0])).after(last_norm)))


def read_text(folder: Path) -> tuple[Transformer, Array] | None:
    """Load SigLIP's text tower and its table of token embeddings, or return None for any other model."""
    if (opened := _open(folder, TEXT)) is None:
        return None
    config, weights = opened
    stem = Stem(None, weights("embeddings.position_embedding.weight"))
    pool = TokenPool(weights.affine("head").after(weights.affine("final_layer_norm")))
    tower = Transformer(_shape(config, -1), stem, _blocks(weights, config), pool)
    return tower, weights("embeddings.token_embedding.weight")


def _open(folder: Path, tower: str) -> tuple[dict[str, Any], Weights] | None:
    """Read a tower's configuration and map its weights, or return None if it is not a native one."""
    config = _config(folder, tower)
    if not config or config["hidden_act"] not in _ACTIVATIONS[config["kind"]]:
        return None
    if tower == TEXT and config["kind"] == "clip":  # CLIP does not pad prompts to full length, so it is fast already
        return None
    last = "text_model.head" if tower == TEXT else "visual_projection"
    last = "vision_model.head.mlp.fc2" if (tower, config["kind"]) == (VISION, "siglip") else last
    tensors = map_weights(folder)
    return (config, Weights(tensors, f"{tower}_model.")) if f"{last}.weight" in tensors else None


def _config(folder: Path, tower: str) -> dict[str, Any]:
    """Return a tower's configuration with its defaults filled in, or an empty dict for an unsupported model."""
    config = read_config(folder / "config.json")
    if (kind := config.get("model_type")) not in _DEFAULTS:
        return {}
    # OpenAI's checkpoints have this older key too. transformers then takes it, with defaults, in place of the other.
    older = config.get(f"{tower}_config_dict") if kind == "clip" else None
    return _DEFAULTS[kind] | (config.get(f"{tower}_config") or {} if older is None else older) | {"kind": kind}


def _shape(config: dict[str, Any], pooled: int | None) -> Shape:
    return Shape(config["num_attention_heads"], config["layer_norm_eps"], config["hidden_act"], pooled)


def _blocks(weights: Weights, config: dict[str, Any]) -> tuple[Block, ...]:
    layers = (f"encoder.layers.{number}" for number in range(config["num_hidden_layers"]))
    return tuple(Block(*(weights.affine(f"{layer}.{part}") for part in _BLOCK.split())) for layer in layers)


def _attention_pool(weights: Weights, last_norm: Affine, heads: int) -> AttentionPool:
    parts = (np.split(weights(f"head.attention.in_proj_{name}"), 3) for name in ("weight", "bias"))
    query, key, value = map(Affine, *parts)
    probe = query(weights("head.probe").ravel()).reshape(heads, 1, -1)
    # The key's bias shifts all of a head's logits equally, so the softmax ignores it.
    directions = (probe @ key.after(last_norm).weight.reshape(heads, probe.shape[2], -1))[:, 0] / probe.shape[2] ** 0.5
    rest = (weights.affine(f"head.{name}") for name in ("attention.out_proj", "layernorm", "mlp.fc1", "mlp.fc2"))
    return AttentionPool(directions, value.after(last_norm), *rest)
