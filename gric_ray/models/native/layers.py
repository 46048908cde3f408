"""A pre-norm transformer as arrays: a stem makes tokens, the blocks do nearly all the work, and a pool ends it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gric_ray.data.rows import Array

TANH_GELU, QUICK_GELU, GELU = "gelu_pytorch_tanh", "quick_gelu", "gelu"
QUICK_GELU_SLOPE = 1.702

MIDDLE = 128  # of int8's levels
TURN = "turn"  # the name, among int8 weights, of the rotation that they expect


@dataclass(frozen=True)
class Affine:
    """A linear layer, with an (outputs, inputs) weight; or the gain and shift of a layer norm."""

    weight: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        return (x * self.weight if self.weight.ndim == 1 else x @ self.weight.T) + self.bias

    def after(self, norm: "Affine") -> "Affine":
        return Affine(self.weight * norm.weight, self(norm.bias))


@dataclass(frozen=True)
class Block:
    attention_norm: Affine
    query: Affine
    key: Affine
    value: Affine
    out: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine


@dataclass(frozen=True)
class Shape:
    """`pooled` is the one token that the pool reads, if it reads only one. The last block then skips the others."""

    heads: int
    epsilon: float
    activation: str
    pooled: int | None


@dataclass(frozen=True)
class Stem:
    """Image patches go through `projection`; the rows of a text's tokens need none. `turn` comes after the norm."""

    projection: Array | None
    positions: Array
    norm: Affine | None = None
    turn: Array | None = None

    def __call__(self, x: Array, shape: Shape) -> Array:
        x = (x if self.projection is None else x @ self.projection.T) + self.positions
        x = self.norm(standardised(x, shape.epsilon)) if self.norm else x
        return x if self.turn is None else x @ self.turn

    def turned(self, turn: Array) -> Self:
        if self.norm or self.projection is None:
            return replace(self, turn=turn)
        return replace(self, projection=turn.T @ self.projection, positions=self.positions @ turn)


@dataclass(frozen=True)
class TokenPool:
    """A projection of one standardised token."""

    projection: Affine

    def gather(self, tokens: Array, shape: Shape) -> Array:
        return standardised(tokens[0], shape.epsilon)

    def finish(self, gathered: Array, shape: Shape) -> Array:
        return self.projection(gathered)

    def turned(self, turn: Array) -> Self:
        return replace(self, projection=replace(self.projection, weight=self.projection.weight @ turn))


@dataclass(frozen=True)
class AttentionPool:
    """SigLIP's. Its query is a constant, so a head weighs tokens by one direction, and projects only their mean."""

    directions: Array
    value: Affine
    out: Affine
    norm: Affine
    up: Affine
    down: Affine

    def gather(self, tokens: Array, shape: Shape) -> Array:
        tokens = standardised(tokens, shape.epsilon)
        logits = self.directions @ tokens.T
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True) @ tokens

    def finish(self, gathered: Array, shape: Shape) -> Array:
        by_head = self.value.weight.reshape(shape.heads, -1, gathered.shape[2])
        values = (gathered.swapaxes(0, 1) @ by_head.mT).swapaxes(0, 1).reshape(len(gathered), -1)
        x = self.out(values + self.value.bias)
        h = self.up(self.norm(standardised(x, shape.epsilon)))
        return x + self.down(h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h * h * h))))

    def turned(self, turn: Array) -> Self:
        value = replace(self.value, weight=self.value.weight @ turn)
        return replace(self, directions=self.directions @ turn, value=value)


@dataclass(frozen=True)
class Transformer:
    shape: Shape
    stem: Stem
    blocks: tuple[Block, ...]
    pool: TokenPool | AttentionPool


def standardised(x: Array, epsilon: float) -> Array:
    x = x - x.mean(axis=-1, keepdims=True)
    x /= np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + epsilon)
    return x
