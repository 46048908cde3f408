"""Runs a tower's blocks in PyTorch. The residual stream stays in fp32, whatever precision the layers use."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from gric_ray.data.rows import Array
from gric_ray.models.native.layers import GELU, QUICK_GELU, QUICK_GELU_SLOPE, TANH_GELU, Affine, Block, Shape

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # each (n, heads, tokens, size)

# oneDNN's names for the activations that it fuses into a matrix product, as (post-op, algorithm).
NO_ACTIVATION, ACTIVATIONS = (
    ("none", ""),
    {TANH_GELU: ("gelu", "tanh"), GELU: ("gelu", "none"), QUICK_GELU: ("swish", "")},
)


class BlockSteps(Protocol):
    """The operations of one block, other than attention itself. Their tensors are (n, tokens, channels)."""

    def project(self, x: Tensor) -> Tensor:
        """Return the queries, keys and values, concatenated."""

    def add_attention(self, x: Tensor, attended: Tensor) -> None:
        """Project the attention output, and add it to the residual stream `x` in place."""

    def add_mlp(self, x: Tensor) -> None:
        """Add the MLP's output to the residual stream `x` in place."""


class BlockStack:
    """Runs batches of shape (n, tokens, width) through all the blocks.

    Every batch goes through one block before any enters the next, so that the block's weights stay in the cache.
    """

    def __init__(self, shape: Shape, blocks: Sequence[BlockSteps], attention: Attention) -> None:
        self._shape, self._blocks, self._attention = shape, blocks, attention

    @torch.inference_mode()
    def __call__(self, batches: Sequence[Array]) -> list[Array]:
        streams = [torch.tensor(batch) for batch in batches]
        for block in self._blocks:
            only = self._shape.pooled if block is self._blocks[-1] else None
            streams = [self._run(block, x, only) for x in streams]
        return [x.numpy() for x in streams]

    def _run(self, block: BlockSteps, x: Tensor, only: int | None) -> Tensor:
        """Apply one block. If `only` is a token's index, the others only serve as keys and values."""
        count, tokens, _ = x.shape
        heads = block.project(x).view(count, tokens, 3, self._shape.heads, -1)
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        if only is not None:
            x, query = x[:, [only]], query[:, :, [only]]
        attended = self._attention(query, key, value).transpose(1, 2)
        block.add_attention(x, attended.flatten(2))
        block.add_mlp(x)
        return x


def fused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Run torch's attention kernel without scaling, since `fold_scales` has moved the scale into the query."""
    return scaled_dot_product_attention(query, key, value, scale=1.0)


def _matmul_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (query @ key.mT).softmax(dim=-1) @ value


def _in_dtype(dtype: torch.dtype, attention: Attention) -> Attention:
    return lambda *heads: attention(*(tensor.to(dtype) for tensor in heads))


# Which is fastest depends on the processor: the fused kernel calls MKL, and products in bf16 go to oneDNN.
ATTENTIONS = {
    "fp32": _in_dtype(torch.float32, fused_attention),
    "bf16": _in_dtype(torch.bfloat16, fused_attention),
    "bf16 products": _in_dtype(torch.bfloat16, _matmul_attention),
}


def fold_scales(block: Block, shape: Shape) -> Block:
    """Return an equivalent block whose constant factors are folded into its weights.

    Attention's scale moves into the query. Quick GELU's slope moves into the MLP, which leaves a plain swish.
    """
    block = replace(block, query=_scaled(block.query, (len(block.query.bias) // shape.heads) ** -0.5))
    if shape.activation != QUICK_GELU:
        return block
    down = replace(block.down, weight=block.down.weight / QUICK_GELU_SLOPE)
    return replace(block, up=_scaled(block.up, QUICK_GELU_SLOPE), down=down)


def _scaled(layer: Affine, factor: float) -> Affine:
    return Affine(layer.weight * factor, layer.bias * factor)
