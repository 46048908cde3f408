"""A block's steps in int8, on oneDNN's kernels. `rounding.py` makes the weights."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from gric_ray.encoders.plain.floats import Linear, MakeLinear
from gric_ray.encoders.plain.parts import GELU, QUICK_GELU, TANH_GELU, Affine, Shape
from gric_ray.encoders.plain.stack import ACTIVATIONS, NOTHING

MIDDLE = 128

# Most of an MLP's units are off. Their zero must be one of the 256 levels: an error that they share adds up.
_ZERO_LEVEL = 20
_LOWEST = {TANH_GELU: 0.1701, GELU: 0.1701, QUICK_GELU: 0.2785}  # of each activation; the last is the swish's


class Int8Steps:
    """What leaves a norm has one fixed scale. What attention and the activation give is scaled token by token."""

    def __init__(self, tensors: Mapping[str, Tensor], shape: Shape, rows: int, linear: MakeLinear) -> None:
        self._epsilon, self._smallest_top = shape.epsilon, _LOWEST[shape.activation] * (255 / _ZERO_LEVEL - 1)
        self._tensors = {key: tensor for key, tensor in tensors.items() if tensor.ndim == 1}
        self._half = torch.full_like(tensors["out.bias"], MIDDLE + 0.5)
        self._project = _Product(tensors, "project", rows, MIDDLE, NOTHING, adds_bias=True)
        self._out = _Product(tensors, "out", rows, MIDDLE, NOTHING, adds_bias=False)
        self._float_mlp: list[Linear] = []
        if tensors["up.weight"].is_floating_point():
            for name, then in (("up", ACTIVATIONS[shape.activation]), ("down", NOTHING)):
                layer = Affine(tensors[f"{name}.weight"].numpy(), tensors[f"{name}.bias"].numpy())
                self._float_mlp.append(linear(layer, then))
        else:
            # The two GELUs differ by far less than a level, and oneDNN's exact one is the quicker.
            activation = ACTIVATIONS[GELU if shape.activation == TANH_GELU else shape.activation]
            self._up = _Product(tensors, "up", rows, MIDDLE, activation, adds_bias=True)
            self._down = _Product(tensors, "down", rows, _ZERO_LEVEL, NOTHING, adds_bias=False)
            self._zero = torch.full_like(tensors["up.bias"], _ZERO_LEVEL + 0.5)

    def project(self, x: Tensor) -> Tensor:
        return self._project(self._normed(x, "project"))

    def add_attention(self, x: Tensor, mixed: Tensor) -> None:
        mixed = mixed.float()
        size = torch.maximum(mixed.amax(dim=1, keepdim=True), -mixed.amin(dim=1, keepdim=True))
        step = size.clamp_(min=1e-12).div_(MIDDLE - 1)
        levels = _cut(torch.addcmul(self._half, mixed, step.reciprocal(), out=mixed))
        x.addcmul_(self._out(levels), step).add_(self._tensors["out.bias"])

    def add_mlp(self, x: Tensor) -> None:
        if self._float_mlp:
            up, down = self._float_mlp
            x += down(up(layer_norm(x, x.shape[1:], eps=self._epsilon)))
            return
        wide = self._up(self._normed(x, "up"))
        step = wide.amax(dim=1, keepdim=True).clamp_(min=self._smallest_top).div_(255 - _ZERO_LEVEL)
        levels = _cut(torch.addcmul(self._zero, wide, step.reciprocal(), out=wide))
        x.addcmul_(self._down(levels), step).add_(self._tensors["down.bias"])

    def _normed(self, x: Tensor, name: str) -> Tensor:
        gain, shift = self._tensors[f"{name}.gain"], self._tensors[f"{name}.shift"]
        return _cut(layer_norm(x, gain.shape, gain, shift, self._epsilon).clamp_(0, 255))


def _cut(levels: Tensor) -> Tensor:
    """torch does this by way of int64, and takes over twice as long."""
    return torch.from_numpy(levels.numpy().astype(np.uint8))


class _Product:
    def __init__(
        self, tensors: Mapping[str, Tensor], name: str, rows: int, zero: int, then: tuple[str, str], *, adds_bias: bool
    ) -> None:
        integers, scale = tensors[f"{name}.weight"], tensors[f"{name}.scale"]
        weight = torch.ops.onednn.qlinear_prepack(integers, [rows, integers.shape[1]])
        bias, no_zeros = tensors[f"{name}.bias"] if adds_bias else None, torch.zeros(len(scale), dtype=torch.int32)
        self._arguments: tuple[object, ...] = (
            1.0,
            zero,
            weight,
            scale,
            no_zeros,
            bias,
            1.0,
            0,
            torch.float32,
            then[0],
            [],
            then[1],
        )

    def __call__(self, levels: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise.default(levels, *self._arguments)
