"""Quantises a tower's blocks to int8, calibrated on a few probe inputs.

- The residual stream is multiplied by a random rotation (QuaRot, Ashkboos et al., 2024). A norm's output is then
  roughly Gaussian and of the same size for any image, so it needs no dynamic scale, and no probe can mislead.
- The first block's MLP stays in floating point: on flat or grey images it would cause most of the error.
- Outlier channels of attention are divided down, and their weights multiplied up (SmoothQuant, Xiao et al., 2023). An
  MLP's units are left alone: one that no probe activated may be the largest for another image.
- Each weight's rounding error is compensated in the weights of correlated inputs (GPTQ, Frantar et al., 2023).
- The mean of the remaining error is added to the bias.
- Weights use as much of the 8 bits as AVX2's pair sums allow, so the integer products are exact on every processor.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

from gric_ray.data.rows import Array
from gric_ray.models.cpu import numpy_threads
from gric_ray.models.native.float_layers import FIRST_MLP, with_float_layers
from gric_ray.models.native.float_steps import fused_qkv
from gric_ray.models.native.layers import (
    GELU,
    QUICK_GELU,
    QUICK_GELU_SLOPE,
    ROTATION,
    TANH_GELU,
    ZERO_POINT,
    Affine,
    Block,
    Shape,
    Transformer,
)
from gric_ray.models.native.torch_blocks import BlockStack

MAX_PAIR_SUM = 128  # AVX2 adds the products of two neighbouring inputs, up to 255 each, in 16 bits

_CLIP_DEVIATIONS = 4.2  # standard deviations between the zero point and the highest level
_GPTQ_DAMPING = 0.05  # the share of the mean input variance that is added to the covariance's diagonal
_GPTQ_BLOCK = 64
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    GELU: gelu,
    TANH_GELU: partial(gelu, approximate="tanh"),
    QUICK_GELU: lambda x: x * (QUICK_GELU_SLOPE * x).sigmoid(),
}


def quantise(tower: Transformer, probes: Array) -> dict[str, Array]:
    """Return a tower's int8 weights, named as `onnx_graph.py` expects. `probes` are inputs to the stem.

    It uses one thread, as a Ray worker does, so that the weights are the same whichever process first needs them.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with numpy_threads().limit(limits=1):
            return _quantise(tower, probes)
    finally:
        torch.set_num_threads(threads)


def _quantise(tower: Transformer, probes: Array) -> dict[str, Array]:
    rotation = _random_rotation(tower.stem.positions.shape[1])
    quantisers = [_BlockQuantiser(block, tower.shape, rotation) for block in tower.blocks]
    BlockStack(replace(tower.shape, pooled=None), quantisers, scaled_dot_product_attention)(
        [tower.stem(probes, tower.shape)]
    )
    tensors = {f"{at}.{key}": value for at, block in enumerate(quantisers) for key, value in block.tensors.items()}
    arrays = {key: value.contiguous().numpy() for key, value in (tensors | {ROTATION: rotation}).items()}
    return with_float_layers(arrays, tower, [FIRST_MLP])


def _random_rotation(width: int) -> Tensor:
    """Build a random rotation that keeps (1, 1, ...) fixed, so that it commutes with layer normalisation."""
    starts = np.random.default_rng(0).standard_normal((2, width, width))
    starts[:, :, 0] = 1
    first, second = torch.linalg.qr(torch.from_numpy(starts)).Q
    return (first @ second.T).float()


class _BlockQuantiser:
    """Runs a block in fp32, and quantises each layer when it sees that layer's inputs."""

    def __init__(self, block: Block, shape: Shape, rotation: Tensor) -> None:
        self._block, self._shape, self._rotation_matrix = block, shape, rotation
        self.tensors: dict[str, Tensor] = {}

    def project(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1)
        weight, bias = _tensors(fused_qkv(self._block).after(self._block.attention_norm))
        normed = layer_norm(x, x.shape[1:], eps=self._shape.epsilon)
        self._quantise_after_norm("attention_norm", ["query", "key", "value"], weight, bias, normed)
        return torch.addmm(bias, normed, weight.T)

    def add_attention(self, x: Tensor, attended: Tensor) -> None:
        x, attended = x.flatten(0, 1), attended.flatten(0, 1)
        weight, bias = _tensors(self._block.out)
        x += torch.addmm(bias, attended, weight.T)
        # Attention averages the values, so shifting and scaling them does the same to its output.
        centre = attended.mean(dim=0)
        smoothing = _smoothing_factors(attended - centre, weight)
        self.tensors["value.bias"].sub_(centre).mul_(smoothing)
        self.tensors["value.scale"].mul_(smoothing)
        self._quantise_into_residual("out", weight / smoothing, bias + weight @ centre, (attended - centre) * smoothing)

    def add_mlp(self, x: Tensor) -> None:
        x = x.flatten(0, 1)
        up, up_bias = _tensors(self._block.up.after(self._block.mlp_norm))
        down, down_bias = _tensors(self._block.down)
        normed = layer_norm(x, x.shape[1:], eps=self._shape.epsilon)
        hidden = _ACTIVATIONS[self._shape.activation](torch.addmm(up_bias, normed, up.T))
        x += torch.addmm(down_bias, hidden, down.T)
        self._quantise_after_norm("mlp_norm", ["up"], up, up_bias, normed)
        self._quantise_into_residual("down", down, down_bias, hidden)

    def _quantise_after_norm(self, norm: str, layers: list[str], weight: Tensor, bias: Tensor, normed: Tensor) -> None:
        centre = normed.mean(dim=0)
        inputs = (normed - centre) @ self._rotation_matrix
        step = _CLIP_DEVIATIONS * inputs.square().mean(dim=1).sqrt().quantile(0.9).clamp(min=1e-3) / (ZERO_POINT - 1)
        self._store(norm, weight=torch.ones_like(centre) / step, bias=-centre @ self._rotation_matrix / step)
        self._quantise_layers(layers, weight @ self._rotation_matrix * step, bias + weight @ centre, inputs / step)

    def _quantise_into_residual(self, layer: str, weight: Tensor, bias: Tensor, inputs: Tensor) -> None:
        self._quantise_layers([layer], self._rotation_matrix.T @ weight, bias @ self._rotation_matrix, inputs)

    def _quantise_layers(self, layers: list[str], weight: Tensor, bias: Tensor, inputs: Tensor) -> None:
        # No GPTQ for the down-projection: a few probes cannot estimate the covariance of an MLP's many units.
        integers, scale = round_weights(weight, None if layers == ["down"] else inputs)
        bias = bias + (weight - integers * scale[:, None]) @ inputs.mean(dim=0)
        for layer, *own in zip(layers, *(whole.chunk(len(layers)) for whole in (integers, scale, bias)), strict=True):
            self._store(layer, weight=own[0].T, scale=own[1].clone(), bias=own[2].clone())

    def _store(self, layer: str, **tensors: Tensor) -> None:
        self.tensors |= {f"{layer}.{name}": tensor for name, tensor in tensors.items()}


def _tensors(layer: Affine) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(layer.weight), torch.from_numpy(layer.bias)


def _smoothing_factors(inputs: Tensor, weight: Tensor) -> Tensor:
    """Compute SmoothQuant's factor for each input channel, which balances its size against that of its weights."""
    size = (inputs.abs().amax(dim=0) * inputs.square().mean(dim=0).sqrt()).sqrt()
    size, reach = (v.clamp(min=max(float(v.quantile(q)), 1e-6)) for v, q in ((size, 0.5), (weight.norm(dim=0), 0.1)))
    return (reach / size).sqrt()


def round_weights(weight: Tensor, inputs: Tensor | None) -> tuple[Tensor, Tensor]:
    """Quantise (outputs, inputs) weights to int8, with GPTQ if sample `inputs` are given.

    Returns the integers, and a scale for each output.
    """
    pairs = torch.nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
    reach = torch.maximum(pairs.abs().amax(dim=2), pairs.sum(dim=2).abs()).amax(dim=1)
    scale = (reach / (MAX_PAIR_SUM - 1)).clamp(min=1e-20)
    wanted = weight / scale[:, None]
    return (wanted.round() if inputs is None else _gptq_round(wanted.T.contiguous(), inputs).T).char(), scale


def _gptq_round(wanted: Tensor, inputs: Tensor) -> Tensor:
    """Round (inputs, outputs) weights in place, one input at a time, passing each error on to later inputs."""
    covariance = torch.cov(inputs.T.double())
    covariance.diagonal().add_(_GPTQ_DAMPING * covariance.diagonal().mean() + 1e-12)
    shares = torch.linalg.cholesky(torch.linalg.inv(covariance), upper=True)
    shares, errors = (shares / shares.diagonal()[:, None]).float(), torch.empty_like(wanted)
    for start in range(0, len(wanted), _GPTQ_BLOCK):
        block_rows = slice(start, start + _GPTQ_BLOCK)
        wanted[block_rows] -= shares[:start, block_rows].T @ errors[:start]
        for row in range(len(wanted))[block_rows]:
            value = wanted[row] - shares[start:row, row] @ errors[start:row]
            whole = value.round().clamp_(1 - MAX_PAIR_SUM, MAX_PAIR_SUM - 1)
            if row % 2:
                whole = whole.clamp_(-MAX_PAIR_SUM - wanted[row - 1], MAX_PAIR_SUM - wanted[row - 1])
            wanted[row], errors[row] = whole, value - whole
    return wanted
