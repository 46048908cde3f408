"""Chooses the PyTorch kernels that run a tower in half precision or int8 fastest on this processor."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gric_ray.data.rows import Array
from gric_ray.models import cpu
from gric_ray.models.native.float_layers import FIRST_MLP
from gric_ray.models.native.float_steps import FloatSteps, MakeLinear, bf16_stem, emulated_linear, packed_linear
from gric_ray.models.native.int8_steps import Int8Steps
from gric_ray.models.native.layers import ROTATION, Affine, Transformer
from gric_ray.models.native.runtime import TowerRunner
from gric_ray.models.native.torch_blocks import ATTENTIONS, NO_ACTIVATION, Attention, BlockStack, fused_attention

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_INT8_BATCH = 4


def half_precision_runner(tower: Transformer, precision: str, threads: int) -> TowerRunner:
    """Prepare a tower to run in fp16 or bf16. fp16 is always emulated, and bf16 where the processor lacks it."""
    torch.set_num_threads(threads)
    linear: MakeLinear = partial(emulated_linear, _DTYPES[precision])
    attention, stem = ATTENTIONS["fp32"], None
    if precision == "bf16" and cpu.has_bf16():
        linear = partial(packed_linear, torch.bfloat16, len(tower.stem.positions))
        attention, stem = _fastest_attention(tower), bf16_stem(tower.stem, tower.shape)
    blocks = [FloatSteps(block, tower.shape, linear) for block in tower.blocks]
    return TowerRunner(tower, BlockStack(tower.shape, blocks, attention), stem)


def int8_runner(tower: Transformer, quantised: Mapping[str, Array], threads: int) -> TowerRunner:
    """Prepare an image tower to run in int8, with bf16 for the stem, attention and the first MLP.

    Integer products are exact, so several images can share one without changing each other's embeddings. Floating-point
    products round differently for each batch size, and so take one image at a time.
    """
    torch.set_num_threads(threads)
    fastest, blocks = _fastest_attention(tower), []

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        attend = fused_attention if query.dtype == torch.float32 else fastest  # a layer that is kept in fp32 stays so
        images = zip(query.split(1), key.split(1), value.split(1), strict=True)
        return torch.cat([attend(*image).transpose(1, 2) for image in images]).transpose(1, 2)

    for at in range(len(tower.blocks)):
        own = {name.partition(".")[2]: array for name, array in quantised.items() if name.startswith(f"{at}.")}
        mlp_dtype = torch.bfloat16 if f"{at}.mlp" == FIRST_MLP else torch.float32
        blocks.append(Int8Steps(own, tower.shape, len(tower.stem.positions), mlp_dtype))
    stack, rotated = BlockStack(tower.shape, blocks, attention), tower.rotated(quantised[ROTATION])

    def in_batches(images: Sequence[Array]) -> list[Array]:
        return stack([np.concatenate(images[at : at + _INT8_BATCH]) for at in range(0, len(images), _INT8_BATCH)])

    return TowerRunner(rotated, in_batches, bf16_stem(rotated.stem, tower.shape))


def float_products() -> dict[str, Callable[[], object]]:
    """Return a matrix product of a B/16's size in fp32 and in bf16, for timing."""
    layer, x = Affine(np.ones((3072, 768), np.float32), np.ones(3072, np.float32)), torch.ones(196, 768)
    return {name: partial(packed_linear(_DTYPES[name], len(x), layer, NO_ACTIVATION), x) for name in ("fp32", "bf16")}


def _fastest_attention(tower: Transformer) -> Attention:
    (tokens, width), heads = tower.stem.positions.shape, tower.shape.heads

    def candidates() -> dict[str, Callable[[], object]]:
        inputs = torch.ones(1, tokens, 3, heads, width // heads, dtype=torch.bfloat16).permute(2, 0, 3, 1, 4)
        return {name: partial(attention, *inputs) for name, attention in ATTENTIONS.items()}

    return ATTENTIONS[cpu.fastest(("attention", tokens, width, heads), candidates)]
