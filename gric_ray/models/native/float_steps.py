"""Runs a transformer block in floating point, on oneDNN's kernels or by emulating a precision in fp32."""

import logging
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gric_ray.data.rows import Array
from gric_ray.errors import first_line
from gric_ray.models.native.layers import Affine, Block, Shape, Stem
from gric_ray.models.native.torch_blocks import ACTIVATIONS, NO_ACTIVATION, fold_scales

log = logging.getLogger(__name__)

Linear = Callable[[Tensor], Tensor]
MakeLinear = Callable[[Affine, tuple[str, str]], Linear]


class FloatSteps:
    """The `BlockSteps` of one block, with linear layers made by the `linear` factory."""

    def __init__(self, block: Block, shape: Shape, linear: MakeLinear) -> None:
        block = fold_scales(block, shape)
        self._attention_norm, self._mlp_norm = (
            _layer_norm(block.attention_norm, shape),
            _layer_norm(block.mlp_norm, shape),
        )
        self._project, self._out = linear(fused_qkv(block), NO_ACTIVATION), linear(block.out, NO_ACTIVATION)
        self._up, self._down = linear(block.up, ACTIVATIONS[shape.activation]), linear(block.down, NO_ACTIVATION)

    def project(self, x: Tensor) -> Tensor:
        return self._project(self._attention_norm(x))

    def add_attention(self, x: Tensor, attended: Tensor) -> None:
        x += self._out(attended)

    def add_mlp(self, x: Tensor) -> None:
        x += self._down(self._up(self._mlp_norm(x)))


def bf16_stem(stem: Stem, shape: Shape) -> Callable[[Array], Array]:
    """Build an image tower's stem with its matrix products in bf16. In fp32 they take up to 7% of a B/16's time."""

    def product(weight: Array) -> Linear:
        layer = Affine(np.ascontiguousarray(weight), np.zeros(len(weight), np.float32))
        return packed_linear(torch.bfloat16, len(stem.positions), layer, NO_ACTIVATION)

    assert stem.projection is not None
    project, positions = product(stem.projection), torch.tensor(stem.positions)
    steps = [_layer_norm(stem.norm, shape)] if stem.norm else []
    steps += [] if stem.rotation is None else [product(stem.rotation.T)]

    def run(patches: Array) -> Array:
        x = project(torch.from_numpy(patches)) + positions
        for step in steps:
            x = step(x)
        return x.float().numpy()

    return run


def fused_qkv(block: Block) -> Affine:
    """Concatenate a block's query, key and value layers into one."""
    layers = (block.query, block.key, block.value)
    return Affine(np.concatenate([layer.weight for layer in layers]), np.concatenate([layer.bias for layer in layers]))


def packed_linear(dtype: torch.dtype, rows: int, layer: Affine, post_op: tuple[str, str]) -> Linear:
    """Build a linear layer on oneDNN's kernels, with the activation fused in.

    The weights are repacked once, for inputs of `rows` rows, instead of at every call. That takes private torch
    operators; where they do not work, public ones give the same result at the speed of fp32.
    """
    if _private_ops_work(dtype):
        return _onednn_linear(dtype, rows, layer, post_op)
    emulated = emulated_linear(dtype, layer, post_op)
    return lambda x: emulated(x).to(dtype)


@cache
def _private_ops_work(dtype: torch.dtype) -> bool:
    """Check torch's private oneDNN operators against public ones, since any torch release may change them."""
    values = np.random.default_rng(0).standard_normal((3, 16, 16), np.float32)
    layer, x = Affine(values[0], values[1, 0]), torch.from_numpy(values[2])
    try:
        for post_op in (NO_ACTIVATION, *ACTIVATIONS.values()):
            found, expected = (
                _onednn_linear(dtype, len(x), layer, post_op)(x),
                emulated_linear(dtype, layer, post_op)(x),
            )
            if not torch.allclose(found.float(), expected, rtol=0.02, atol=0.02):
                raise ValueError("they give wrong results")
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        log.warning("This torch's oneDNN operators cannot be used (%s), so slower ones run instead.", first_line(error))
        return False
    return True


def _onednn_linear(dtype: torch.dtype, rows: int, layer: Affine, post_op: tuple[str, str]) -> Linear:
    weight = torch.ops.mkldnn._reorder_linear_weight(torch.from_numpy(layer.weight).to(dtype), rows)
    bias, product = torch.from_numpy(layer.bias).to(dtype), torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x.to(dtype), weight, bias, post_op[0], [], post_op[1])


def emulated_linear(dtype: torch.dtype, layer: Affine, post_op: tuple[str, str]) -> Linear:
    """Build a linear layer that rounds as hardware for `dtype` would, but computes in fp32.

    torch's own fallback for a precision that the processor lacks is many times slower.
    """
    weight, bias = (torch.from_numpy(array).to(dtype).float() for array in (layer.weight, layer.bias))
    activations: dict[str, Linear] = {
        "gelu": partial(functional.gelu, approximate=post_op[1]),
        "swish": functional.silu,
    }
    activation = activations.get(post_op[0])

    def linear(x: Tensor) -> Tensor:
        y = functional.linear(x.to(dtype).float(), weight, bias)
        return (activation(y) if activation else y).to(dtype).float()

    return linear


def _layer_norm(norm: Affine, shape: Shape) -> Linear:
    gain, shift = torch.tensor(norm.weight), torch.tensor(norm.bias)
    return lambda x: functional.layer_norm(x, gain.shape, gain, shift, shape.epsilon)
