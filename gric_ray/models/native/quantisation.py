"""Rounds a tower's blocks to int8, from what they do on a few probes.

- The sum that runs through the blocks is turned by a random rotation (QuaRot, Ashkboos et al., 2024). What leaves a
  norm is then bell-shaped and of one size for any image, so it needs no scale of its own, and no probe can mislead.
- The first block's MLP stays in floating point: on flat or grey images it would cause most of the error.
- Loud channels of attention are divided down, and their weights multiplied up (SmoothQuant, Xiao et al., 2023). An
  MLP's units are left alone: one that no probe woke may be the loudest for another image.
- Each weight's rounding error is passed on to the inputs that go with its own (GPTQ, Frantar et al., 2023).
- The mean of the error that remains goes into the bias.
- Weights use as much of the 8 bits as AVX2's pair sums allow, so every processor computes the same.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

from gric_ray.data.rows import Array
from gric_ray.models.native.float_steps import side_by_side
from gric_ray.models.native.layers import (
    GELU,
    MIDDLE,
    QUICK_GELU,
    QUICK_GELU_SLOPE,
    TANH_GELU,
    TURN,
    Affine,
    Block,
    Shape,
    Transformer,
)
from gric_ray.models.native.torch_blocks import Stack

PAIR_SUM = 128  # AVX2 adds the products of two neighbouring inputs, up to 255 each, in 16 bits

_DEVIATIONS = 4.2  # that fit between the middle level and the last
_DOUBT = 0.05  # the share of an input's variance that is taken to go with no other input
_STRIP = 64
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    GELU: gelu,
    TANH_GELU: partial(gelu, approximate="tanh"),
    QUICK_GELU: lambda x: x * (QUICK_GELU_SLOPE * x).sigmoid(),
}


def rounded(tower: Transformer, probes: Array) -> dict[str, Array]:
    """`probes` are what the stem takes. The names are those of `graph.py`."""
    turn = _rotation(tower.stem.positions.shape[1])
    watched = [_Watched(block, tower.shape, turn, rounds_mlp=at > 0) for at, block in enumerate(tower.blocks)]
    Stack(replace(tower.shape, pooled=None), watched, scaled_dot_product_attention)(tower.stem(probes, tower.shape))
    tensors = {f"{at}.{key}": value for at, block in enumerate(watched) for key, value in block.tensors.items()}
    return {key: value.contiguous().numpy() for key, value in (tensors | {TURN: turn}).items()}


def _rotation(width: int) -> Tensor:
    """It keeps (1, 1, ...) in place, so it can pass through a layer norm."""
    starts = np.random.default_rng(0).standard_normal((2, width, width))
    starts[:, :, 0] = 1
    first, second = torch.linalg.qr(torch.from_numpy(starts)).Q
    return (first @ second.T).float()


class _Watched:
    """Runs a block in fp32, and rounds each layer as it sees that layer's inputs."""

    def __init__(self, block: Block, shape: Shape, turn: Tensor, *, rounds_mlp: bool) -> None:
        self._block, self._shape, self._turn, self._rounds_mlp = block, shape, turn, rounds_mlp
        self.tensors: dict[str, Tensor] = {}

    def project(self, x: Tensor) -> Tensor:
        weight, bias = _tensors(side_by_side(self._block).after(self._block.attention_norm))
        normed = layer_norm(x, x.shape[1:], eps=self._shape.epsilon)
        self._after_norm("attention_norm", ["query", "key", "value"], weight, bias, normed)
        return torch.addmm(bias, normed, weight.T)

    def add_attention(self, x: Tensor, mixed: Tensor) -> None:
        weight, bias = _tensors(self._block.out)
        x += torch.addmm(bias, mixed, weight.T)
        # Attention takes means of the values, so what is done to them is done to its result.
        centre = mixed.mean(dim=0)
        damping = _damping(mixed - centre, weight)
        self.tensors["value.bias"].sub_(centre).mul_(damping)
        self.tensors["value.scale"].mul_(damping)
        self._into_sum("out", weight / damping, bias + weight @ centre, (mixed - centre) * damping)

    def add_mlp(self, x: Tensor) -> None:
        up, up_bias = _tensors(self._block.up.after(self._block.mlp_norm))
        down, down_bias = _tensors(self._block.down)
        normed = layer_norm(x, x.shape[1:], eps=self._shape.epsilon)
        wide = _ACTIVATIONS[self._shape.activation](torch.addmm(up_bias, normed, up.T))
        x += torch.addmm(down_bias, wide, down.T)
        if self._rounds_mlp:
            self._after_norm("mlp_norm", ["up"], up, up_bias, normed)
            self._into_sum("down", down, down_bias, wide)
        else:
            self._keep("mlp_norm", weight=torch.ones_like(down_bias), bias=torch.zeros_like(down_bias))
            self._keep("up", weight=up @ self._turn, bias=up_bias.clone())
            self._keep("down", weight=self._turn.T @ down, bias=down_bias @ self._turn)

    def _after_norm(self, norm: str, layers: list[str], weight: Tensor, bias: Tensor, normed: Tensor) -> None:
        centre = normed.mean(dim=0)
        inputs = (normed - centre) @ self._turn
        step = _DEVIATIONS * inputs.square().mean(dim=1).sqrt().quantile(0.9).clamp(min=1e-3) / (MIDDLE - 1)
        self._keep(norm, weight=torch.ones_like(centre) / step, bias=-centre @ self._turn / step)
        self._round(layers, weight @ self._turn * step, bias + weight @ centre, inputs / step)

    def _into_sum(self, layer: str, weight: Tensor, bias: Tensor, inputs: Tensor) -> None:
        self._round([layer], self._turn.T @ weight, bias @ self._turn, inputs)

    def _round(self, layers: list[str], weight: Tensor, bias: Tensor, inputs: Tensor) -> None:
        # A few probes say too little about the many units of an MLP.
        integers, scale = round_weights(weight, None if layers == ["down"] else inputs)
        bias = bias + (weight - integers * scale[:, None]) @ inputs.mean(dim=0)
        for layer, *own in zip(layers, *(whole.chunk(len(layers)) for whole in (integers, scale, bias)), strict=True):
            self._keep(layer, weight=own[0].T, scale=own[1].clone(), bias=own[2].clone())

    def _keep(self, layer: str, **tensors: Tensor) -> None:
        self.tensors |= {f"{layer}.{name}": tensor for name, tensor in tensors.items()}


def _tensors(layer: Affine) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(layer.weight), torch.from_numpy(layer.bias)


def _damping(inputs: Tensor, weight: Tensor) -> Tensor:
    size = (inputs.abs().amax(dim=0) * inputs.square().mean(dim=0).sqrt()).sqrt()
    size, reach = (v.clamp(min=max(float(v.quantile(q)), 1e-6)) for v, q in ((size, 0.5), (weight.norm(dim=0), 0.1)))
    return (reach / size).sqrt()


def round_weights(weight: Tensor, inputs: Tensor | None) -> tuple[Tensor, Tensor]:
    """(outputs, inputs) weights as int8, and a scale for each output."""
    pairs = torch.nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
    reach = torch.maximum(pairs.abs().amax(dim=2), pairs.sum(dim=2).abs()).amax(dim=1)
    scale = (reach / (PAIR_SUM - 1)).clamp(min=1e-20)
    wanted = weight / scale[:, None]
    return (wanted.round() if inputs is None else _passing_errors_on(wanted.T.contiguous(), inputs).T).char(), scale


def _passing_errors_on(wanted: Tensor, inputs: Tensor) -> Tensor:
    """Rounds (inputs, outputs) weights one input after another, in place."""
    covariance = torch.cov(inputs.T.double())
    covariance.diagonal().add_(_DOUBT * covariance.diagonal().mean() + 1e-12)
    shares = torch.linalg.cholesky(torch.linalg.inv(covariance), upper=True)
    shares, errors = (shares / shares.diagonal()[:, None]).float(), torch.empty_like(wanted)
    for start in range(0, len(wanted), _STRIP):
        strip = slice(start, start + _STRIP)
        wanted[strip] -= shares[:start, strip].T @ errors[:start]
        for row in range(len(wanted))[strip]:
            value = wanted[row] - shares[start:row, row] @ errors[start:row]
            whole = value.round().clamp_(1 - PAIR_SUM, PAIR_SUM - 1)
            if row % 2:
                whole = whole.clamp_(-PAIR_SUM - wanted[row - 1], PAIR_SUM - wanted[row - 1])
            wanted[row], errors[row] = whole, value - whole
    return wanted
