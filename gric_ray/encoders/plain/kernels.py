"""Puts a tower's blocks on the PyTorch kernels that are quickest on this processor."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from gric_ray.encoders import processor
from gric_ray.encoders.cache import cached
from gric_ray.encoders.plain.floats import FloatSteps, MakeLinear, packed_linear, rounded_linear
from gric_ray.encoders.plain.int8 import Int8Steps
from gric_ray.encoders.plain.parts import Affine, Transformer
from gric_ray.encoders.plain.rounding import rounded
from gric_ray.encoders.plain.runtime import Ends
from gric_ray.encoders.plain.stack import ATTENTIONS, NOTHING, Attention, Stack
from gric_ray.fitting.rows import Array

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_WEIGHTS = "weights.safetensors"
_RECIPE = 1


def in_half(tower: Transformer, precision: str) -> Ends:
    linear: MakeLinear = partial(rounded_linear, _DTYPES[precision])
    attention = ATTENTIONS["fp32"]
    if precision == "bf16" and processor.has_bf16():
        linear = partial(packed_linear, torch.bfloat16, len(tower.stem.positions))
        attention = _quickest_attention(tower, torch.bfloat16)
    return Ends(tower, Stack(tower.shape, [FloatSteps(b, tower.shape, linear) for b in tower.blocks], attention))


def rounded_once(tower: Transformer, key: object, probes: Callable[[], Array]) -> dict[str, torch.Tensor]:
    def build(folder: Path) -> None:
        safetensors.torch.save_file(rounded(tower, probes()), folder / _WEIGHTS)

    return safetensors.torch.load_file(cached("int8", (_RECIPE, key), build) / _WEIGHTS)


def in_int8(tower: Transformer, tensors: dict[str, torch.Tensor], *, at_once: int = 1) -> Ends:
    rows, turn = at_once * len(tower.stem.positions), tensors["turn"].numpy()
    linear, blocks = partial(packed_linear, _DTYPES[quickest_float()], rows), []
    for prefix in (f"{at}." for at in range(len(tower.blocks))):
        own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        blocks.append(Int8Steps(own, tower.shape, rows, linear))
    turned = replace(tower, stem=tower.stem.turned(turn), pool=tower.pool.turned(turn))
    return Ends(turned, Stack(tower.shape, blocks, _quickest_attention(tower, torch.float32)))


def quickest_float() -> str:
    """Having bf16 is not enough: Intel's processors without AMX take twice as long for it as for fp32."""

    def products() -> dict[str, Callable[[], object]]:
        layer, x = Affine(np.ones((3072, 768), np.float32), np.ones(3072, np.float32)), torch.ones(196, 768)
        return {name: partial(packed_linear(_DTYPES[name], len(x), layer, NOTHING), x) for name in ("fp32", "bf16")}

    return processor.quickest("products", products) if processor.has_bf16() else "fp32"


def _quickest_attention(tower: Transformer, given: torch.dtype) -> Attention:
    (tokens, width), heads = tower.stem.positions.shape, tower.shape.heads

    def ways() -> dict[str, Callable[[], object]]:
        inputs = torch.ones(1, tokens, 3, heads, width // heads, dtype=given).permute(2, 0, 3, 1, 4)
        return {name: partial(attention, *inputs) for name, attention in ATTENTIONS.items()}

    is_open = quickest_float() == "bf16"
    return ATTENTIONS[processor.quickest(("attention", tokens, width, heads, given), ways) if is_open else "fp32"]
