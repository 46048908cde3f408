"""A block's steps in floating point: on oneDNN's kernels, or any precision's rounding on fp32 arithmetic."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gric_ray.models.native.layers import Affine, Block, Shape
from gric_ray.models.native.torch_blocks import ACTIVATIONS, NOTHING, arranged

Linear = Callable[[Tensor], Tensor]
MakeLinear = Callable[[Affine, tuple[str, str]], Linear]


class FloatSteps:
    def __init__(self, block: Block, shape: Shape, linear: MakeLinear) -> None:
        block = arranged(block, shape)
        self._attention_norm, self._mlp_norm = _norm(block.attention_norm, shape), _norm(block.mlp_norm, shape)
        self._project, self._out = linear(side_by_side(block), NOTHING), linear(block.out, NOTHING)
        self._up, self._down = linear(block.up, ACTIVATIONS[shape.activation]), linear(block.down, NOTHING)

    def project(self, x: Tensor) -> Tensor:
        return self._project(self._attention_norm(x))

    def add_attention(self, x: Tensor, mixed: Tensor) -> None:
        x += self._out(mixed)

    def add_mlp(self, x: Tensor) -> None:
        x += self._down(self._up(self._mlp_norm(x)))


def side_by_side(block: Block) -> Affine:
    layers = (block.query, block.key, block.value)
    return Affine(np.concatenate([layer.weight for layer in layers]), np.concatenate([layer.bias for layer in layers]))


def packed_linear(dtype: torch.dtype, rows: int, layer: Affine, then: tuple[str, str]) -> Linear:
    """The weights are laid out once, for so many `rows`, and not at every call."""
    weight = torch.ops.mkldnn._reorder_linear_weight(torch.from_numpy(layer.weight).to(dtype), rows)
    bias, product = torch.from_numpy(layer.bias).to(dtype), torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x.to(dtype), weight, bias, then[0], [], then[1])


def rounded_linear(dtype: torch.dtype, layer: Affine, then: tuple[str, str]) -> Linear:
    """What hardware for `dtype` would give, at the speed of fp32. torch's own fallback is many times slower."""
    weight, bias = (torch.from_numpy(array).to(dtype).float() for array in (layer.weight, layer.bias))
    activations: dict[str, Linear] = {"gelu": partial(functional.gelu, approximate=then[1]), "swish": functional.silu}
    activation = activations.get(then[0])

    def linear(x: Tensor) -> Tensor:
        y = functional.linear(x.to(dtype).float(), weight, bias)
        return (activation(y) if activation else y).to(dtype).float()

    return linear


def _norm(norm: Affine, shape: Shape) -> Linear:
    gain, shift = torch.tensor(norm.weight), torch.tensor(norm.bias)
    return lambda x: functional.layer_norm(x, gain.shape, gain, shift, shape.epsilon)
