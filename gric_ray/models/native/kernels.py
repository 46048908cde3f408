"""Puts a tower's blocks, in half precision, on the PyTorch kernels that are quickest on this processor."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from gric_ray.models import cpu
from gric_ray.models.native.float_steps import FloatSteps, MakeLinear, packed_linear, rounded_linear
from gric_ray.models.native.layers import Affine, Transformer
from gric_ray.models.native.runtime import Ends
from gric_ray.models.native.torch_blocks import ATTENTIONS, NOTHING, Attention, Stack

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def in_half(tower: Transformer, precision: str) -> Ends:
    linear: MakeLinear = partial(rounded_linear, _DTYPES[precision])
    attention = ATTENTIONS["fp32"]
    if precision == "bf16" and cpu.has_bf16():
        linear = partial(packed_linear, torch.bfloat16, len(tower.stem.positions))
        attention = _quickest_attention(tower)
    return Ends(tower, Stack(tower.shape, [FloatSteps(b, tower.shape, linear) for b in tower.blocks], attention))


def quickest_float() -> str:
    """Having bf16 is not enough: Intel's processors without AMX take twice as long for it as for fp32."""

    def products() -> dict[str, Callable[[], object]]:
        layer, x = Affine(np.ones((3072, 768), np.float32), np.ones(3072, np.float32)), torch.ones(196, 768)
        return {name: partial(packed_linear(_DTYPES[name], len(x), layer, NOTHING), x) for name in ("fp32", "bf16")}

    return cpu.quickest("products", products) if cpu.has_bf16() else "fp32"


def _quickest_attention(tower: Transformer) -> Attention:
    (tokens, width), heads = tower.stem.positions.shape, tower.shape.heads

    def ways() -> dict[str, Callable[[], object]]:
        inputs = torch.ones(1, tokens, 3, heads, width // heads, dtype=torch.bfloat16).permute(2, 0, 3, 1, 4)
        return {name: partial(attention, *inputs) for name, attention in ATTENTIONS.items()}

    return ATTENTIONS[cpu.quickest(("attention", tokens, width, heads), ways)]
