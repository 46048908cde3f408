"""Represents a pre-norm transformer as NumPy arrays.

A stem turns the input into tokens, the blocks do nearly all the work, and a pool reduces the tokens to an embedding.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gric_ray.data.rows import Array

TANH_GELU, QUICK_GELU, GELU = "gelu_pytorch_tanh", "quick_gelu", "gelu"
QUICK_GELU_SLOPE = 1.702

ZERO_POINT = 128  # the uint8 level that stands for zero
# Most of an MLP's activations are about zero. Zero must be exactly one of the 256 levels, or their errors add up.
MLP_ZERO_POINT = 20
GELU_MINIMUM = -0.1701
ROTATION = "turn"  # the key under which int8 weights store the rotation that they expect of their input


@dataclass(frozen=True)
class Affine:
    """A linear layer with an (outputs, inputs) weight, or the gain and shift of a layer norm."""

    weight: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        return (x * self.weight if self.weight.ndim == 1 else x @ self.weight.T) + self.bias

    def after(self, norm: "Affine") -> "Affine":
        """Fold the gain and shift of a preceding layer norm into this linear layer."""
        return Affine(self.weight * norm.weight, self(norm.bias))


@dataclass(frozen=True)
class Block:
    """The weights of one transformer block: self-attention, then an MLP."""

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
    """A transformer's hyperparameters. Its repr is part of a cache key.

    `pooled` is the index of the token that the pool reads, if it reads only one. The last block then skips the others.
    """

    heads: int
    epsilon: float
    activation: str
    pooled: int | None


@dataclass(frozen=True)
class Stem:
    """The input layer: a projection, position embeddings, an optional norm, and then an optional rotation.

    Image patches go through `projection`; a text's token embeddings need none.
    """

    projection: Array | None
    positions: Array
    norm: Affine | None = None
    rotation: Array | None = None

    def __call__(self, x: Array, shape: Shape) -> Array:
        x = (x if self.projection is None else x @ self.projection.T) + self.positions
        x = self.norm(standardised(x, shape.epsilon)) if self.norm else x
        return x if self.rotation is None else x @ self.rotation

    def rotated(self, rotation: Array) -> Self:
        """Return a stem whose output is rotated, with the rotation folded into its weights where possible."""
        if self.norm or self.projection is None:
            return replace(self, rotation=rotation)
        return replace(self, projection=rotation.T @ self.projection, positions=self.positions @ rotation)


@dataclass(frozen=True)
class TokenPool:
    """Pools by normalising one token and projecting it."""

    projection: Affine

    def __call__(self, tokens: Array, shape: Shape) -> Array:
        return self.projection(standardised(tokens[0], shape.epsilon))

    def rotated(self, rotation: Array) -> Self:
        return replace(self, projection=replace(self.projection, weight=self.projection.weight @ rotation))


@dataclass(frozen=True)
class PatchOutput(TokenPool):
    """Takes the place of a `TokenPool`, and gives every token from the `first` on instead."""

    first: int

    def __call__(self, tokens: Array, shape: Shape) -> Array:
        return self.projection(standardised(tokens[self.first :], shape.epsilon))


@dataclass(frozen=True)
class AttentionPool:
    """SigLIP's attention pooling head.

    Its query is a constant, so each head weighs the tokens along one direction, and projects only their weighted mean.
    """

    directions: Array
    value: Affine
    out: Affine
    norm: Affine
    up: Affine
    down: Affine

    def __call__(self, tokens: Array, shape: Shape) -> Array:
        tokens = standardised(tokens, shape.epsilon)
        logits = self.directions @ tokens.T
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        means = weights / weights.sum(axis=1, keepdims=True) @ tokens
        values = (self.value.weight.reshape(shape.heads, -1, means.shape[1]) @ means[:, :, None]).ravel()
        x = self.out(values + self.value.bias)
        h = self.up(self.norm(standardised(x, shape.epsilon)))
        return x + self.down(h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h * h * h))))

    def rotated(self, rotation: Array) -> Self:
        value = replace(self.value, weight=self.value.weight @ rotation)
        return replace(self, directions=self.directions @ rotation, value=value)


@dataclass(frozen=True)
class Transformer:
    """The weights and hyperparameters of one tower."""

    shape: Shape
    stem: Stem
    blocks: tuple[Block, ...]
    pool: TokenPool | AttentionPool

    def rotated(self, rotation: Array) -> Self:
        """Return a tower whose stem and pool suit int8 blocks, which work on a rotated residual stream."""
        return replace(self, stem=self.stem.rotated(rotation), pool=self.pool.rotated(rotation))

    def for_patches(self, *, with_class_token: bool = False) -> Self:
        """Return a tower that gives each patch's token, in the space of the class token."""
        assert isinstance(self.pool, TokenPool)
        pool = PatchOutput(self.pool.projection, first=0 if with_class_token else 1)
        return replace(self, shape=replace(self.shape, pooled=None), pool=pool)


def standardised(x: Array, epsilon: float) -> Array:
    """Apply layer normalisation, without a gain or shift."""
    x = x - x.mean(axis=-1, keepdims=True)
    x /= np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + epsilon)
    return x
