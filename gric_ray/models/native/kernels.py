"""Chooses the PyTorch kernels that run a tower in half precision fastest on this processor."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from gric_ray.models import cpu
from gric_ray.models.native.float_steps import FloatSteps, MakeLinear, emulated_linear, packed_linear
from gric_ray.models.native.layers import Affine, Transformer
from gric_ray.models.native.runtime import TowerRunner
from gric_ray.models.native.torch_blocks import ATTENTIONS, NO_ACTIVATION, Attention, BlockStack

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def half_precision_runner(tower: Transformer, precision: str) -> TowerRunner:
    """Prepare a tower to run in fp16 or bf16. Only bf16 can use the hardware; otherwise it is emulated."""
    linear: MakeLinear = partial(emulated_linear, _DTYPES[precision])
    attention = ATTENTIONS["fp32"]
    if precision == "bf16" and cpu.has_bf16():
        linear = partial(packed_linear, torch.bfloat16, len(tower.stem.positions))
        attention = _fastest_attention(tower)
    return TowerRunner(
        tower, BlockStack(tower.shape, [FloatSteps(b, tower.shape, linear) for b in tower.blocks], attention)
    )


def fastest_float() -> str:
    """Benchmark a matrix product to choose between fp32 and bf16.

    Having bf16 instructions is not enough: Intel's processors without AMX take twice as long for bf16 as for fp32.
    """

    def products() -> dict[str, Callable[[], object]]:
        layer, x = Affine(np.ones((3072, 768), np.float32), np.ones(3072, np.float32)), torch.ones(196, 768)
        return {
            name: partial(packed_linear(_DTYPES[name], len(x), layer, NO_ACTIVATION), x) for name in ("fp32", "bf16")
        }

    return cpu.fastest("products", products) if cpu.has_bf16() else "fp32"


def _fastest_attention(tower: Transformer) -> Attention:
    (tokens, width), heads = tower.stem.positions.shape, tower.shape.heads

    def candidates() -> dict[str, Callable[[], object]]:
        inputs = torch.ones(1, tokens, 3, heads, width // heads, dtype=torch.bfloat16).permute(2, 0, 3, 1, 4)
        return {name: partial(attention, *inputs) for name, attention in ATTENTIONS.items()}

    return ATTENTIONS[cpu.fastest(("attention", tokens, width, heads), candidates)]
