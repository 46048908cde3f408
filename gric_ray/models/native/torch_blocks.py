"""The blocks in PyTorch. A precision supplies each block's steps; the sum that runs through them stays in fp32."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from gric_ray.data.rows import Array
from gric_ray.models.native.layers import GELU, QUICK_GELU, QUICK_GELU_SLOPE, TANH_GELU, Affine, Block, Shape

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # each (n, heads, tokens, size)

# What oneDNN does to a product before it leaves the registers.
NOTHING, ACTIVATIONS = ("none", ""), {TANH_GELU: ("gelu", "tanh"), GELU: ("gelu", "none"), QUICK_GELU: ("swish", "")}


class Steps(Protocol):
    """Of one block. All take a row for each token."""

    def project(self, x: Tensor) -> Tensor:
        """Queries, keys and values, side by side."""

    def add_attention(self, x: Tensor, mixed: Tensor) -> None: ...

    def add_mlp(self, x: Tensor) -> None: ...


class Stack:
    def __init__(self, shape: Shape, blocks: Sequence[Steps], attention: Attention) -> None:
        self._shape, self._blocks, self._attention = shape, blocks, attention

    @torch.inference_mode()
    def __call__(self, batch: Array) -> Array:
        (count, tokens, width), pooled = batch.shape, self._shape.pooled
        x = torch.tensor(batch).view(-1, width)
        for block in self._blocks:
            heads = block.project(x).view(count, tokens, 3, self._shape.heads, -1).permute(2, 0, 3, 1, 4)
            mixed = self._attention(*heads).transpose(1, 2)
            if pooled is not None and block is self._blocks[-1]:
                x, mixed = x.view(count, tokens, width)[:, pooled].contiguous(), mixed[:, pooled]
            block.add_attention(x, mixed.reshape(-1, width))
            block.add_mlp(x)
        return x.view(count, -1, width).numpy()


def fused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return scaled_dot_product_attention(query, key, value, scale=1.0)


def _by_products(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (query @ key.mT).softmax(dim=-1) @ value


def _in(dtype: torch.dtype, attention: Attention) -> Attention:
    return lambda *heads: attention(*(tensor.to(dtype) for tensor in heads))


# Which is quickest depends on the processor: the fused kernel calls MKL, and products in bf16 go to oneDNN.
ATTENTIONS = {
    "fp32": _in(torch.float32, fused_attention),
    "bf16": _in(torch.bfloat16, fused_attention),
    "bf16 products": _in(torch.bfloat16, _by_products),
}


def arranged(block: Block, shape: Shape) -> Block:
    """The same block, with attention's scale in its query, and with quick GELU's slope moved out to leave a swish."""
    block = replace(block, query=_times(block.query, (len(block.query.bias) // shape.heads) ** -0.5))
    if shape.activation != QUICK_GELU:
        return block
    down = replace(block.down, weight=block.down.weight / QUICK_GELU_SLOPE)
    return replace(block, up=_times(block.up, QUICK_GELU_SLOPE), down=down)


def _times(layer: Affine, factor: float) -> Affine:
    return Affine(layer.weight * factor, layer.bias * factor)
