"""Rounds a tower's blocks to int8, from what they do on a few probes.

- The sum that runs through the blocks is turned by a random rotation (QuaRot, Ashkboos et al., 2024). What leaves a
  norm is then bell-shaped and of one size for any image, so it needs no scale of its own, and no probe can mislead.
- The first block's MLP stays in floating point: on flat or grey images it would cause most of the error.
- Loud channels of attention are divided down, and their weights multiplied up (SmoothQuant, Xiao et al., 2023). An
  MLP's units are left alone: one that no probe woke may be the loudest for another image.
- Each weight's rounding error is passed on to the inputs that go with its own (GPTQ, Frantar et al., 2023).
- The mean of the error that remains goes into the bias.
- Weights use as much of the 8 bits as AVX2's pair sums allow, so every x86 processor computes the same.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from gric_ray.encoders.plain.floats import rounded_linear, side_by_side
from gric_ray.encoders.plain.int8 import MIDDLE
from gric_ray.encoders.plain.parts import Affine, Block, Shape, Transformer
from gric_ray.encoders.plain.stack import ACTIVATIONS, Stack, arranged, fused_attention
from gric_ray.fitting.rows import Array

PAIR_SUM = 128  # AVX2 adds the products of two neighbouring inputs, up to 255 each, in 16 bits

_DEVIATIONS = 4.2  # that fit between the middle level and the last
_DOUBT = 0.05  # the share of an input's variance that is taken to go with no other input
_STRIP = 64


def rounded(tower: Transformer, probes: Array) -> dict[str, Tensor]:
    """`probes` are what the stem takes. Keys are a block's number, a dot, and a key of `Int8Steps`; and `turn`."""
    turn = _rotation(tower.stem.positions.shape[1])
    watched = [_Watched(block, tower.shape, turn, rounds_mlp=at > 0) for at, block in enumerate(tower.blocks)]
    Stack(replace(tower.shape, pooled=None), watched, fused_attention)(tower.stem(probes, tower.shape))
    tensors = {f"{at}.{key}": value for at, block in enumerate(watched) for key, value in block.tensors.items()}
    return {key: value.contiguous() for key, value in (tensors | {"turn": turn}).items()}


def _rotation(width: int) -> Tensor:
    """It keeps (1, 1, ...) in place, so it can pass through a layer norm."""
    starts = np.random.default_rng(0).standard_normal((2, width, width))
    starts[:, :, 0] = 1
    first, second = torch.linalg.qr(torch.from_numpy(starts)).Q
    return (first @ second.T).float()


class _Watched:
    """Runs a block in fp32, and rounds each layer as it sees that layer's inputs."""

    def __init__(self, block: Block, shape: Shape, turn: Tensor, *, rounds_mlp: bool) -> None:
        self._block, self._shape, self._turn, self._rounds_mlp = arranged(block, shape), shape, turn, rounds_mlp
        self.tensors: dict[str, Tensor] = {}

    def project(self, x: Tensor) -> Tensor:
        weight, bias = _tensors(side_by_side(self._block).after(self._block.attention_norm))
        normed = layer_norm(x, x.shape[1:], eps=self._shape.epsilon)
        self._after_norm("project", weight, bias, normed)
        return torch.addmm(bias, normed, weight.T)

    def add_attention(self, x: Tensor, mixed: Tensor) -> None:
        weight, bias = _tensors(self._block.out)
        x += torch.addmm(bias, mixed, weight.T)
        # Attention takes means of the values, so what is done to them is done to its result.
        centre = mixed.mean(dim=0)
        damping, values = _damping(mixed - centre, weight), slice(-len(centre), None)
        self.tensors["project.bias"][values].sub_(centre).mul_(damping)
        self.tensors["project.scale"][values].mul_(damping)
        self._into_sum("out", weight / damping, bias + weight @ centre, (mixed - centre) * damping)

    def add_mlp(self, x: Tensor) -> None:
        up, normed = self._block.up.after(self._block.mlp_norm), layer_norm(x, x.shape[1:], eps=self._shape.epsilon)
        wide = rounded_linear(torch.float32, up, ACTIVATIONS[self._shape.activation])(normed)
        weight, bias = _tensors(self._block.down)
        x += torch.addmm(bias, wide, weight.T)
        if self._rounds_mlp:
            self._after_norm("up", *_tensors(up), normed)
            self._into_sum("down", weight, bias, wide)
        else:
            self.tensors |= {
                "up.weight": torch.from_numpy(up.weight) @ self._turn,
                "up.bias": torch.from_numpy(up.bias),
            }
            self.tensors |= {"down.weight": self._turn.T @ weight, "down.bias": bias @ self._turn}

    def _after_norm(self, name: str, weight: Tensor, bias: Tensor, normed: Tensor) -> None:
        centre = normed.mean(dim=0)
        inputs = (normed - centre) @ self._turn
        step = _DEVIATIONS * inputs.square().mean(dim=1).sqrt().quantile(0.9).clamp(min=1e-3) / (MIDDLE - 1)
        self.tensors[f"{name}.gain"] = torch.ones_like(centre) / step
        self.tensors[f"{name}.shift"] = (
            MIDDLE + 0.5 - centre @ self._turn / step
        )  # the half turns cutting into rounding
        self._round(name, weight @ self._turn * step, bias + weight @ centre, inputs / step)

    def _into_sum(self, name: str, weight: Tensor, bias: Tensor, inputs: Tensor) -> None:
        self._round(name, self._turn.T @ weight, bias @ self._turn, inputs)

    def _round(self, name: str, weight: Tensor, bias: Tensor, inputs: Tensor) -> None:
        # A few probes say too little about the many units of an MLP.
        integers, scale = round_weights(weight, None if name == "down" else inputs)
        bias = bias + (weight - integers * scale[:, None]) @ inputs.mean(dim=0)
        self.tensors |= {f"{name}.weight": integers, f"{name}.scale": scale, f"{name}.bias": bias}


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
