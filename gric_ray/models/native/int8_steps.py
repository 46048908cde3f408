"""Runs a quantised block on oneDNN's int8 kernels, with the same weights and levels as `onnx_graph.py`.

Unlike ONNX Runtime, oneDNN fuses the activation into the product, and can run attention in bf16.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from gric_ray.data.rows import Array
from gric_ray.models.native.float_steps import Linear, packed_linear
from gric_ray.models.native.int8_products import int8_linear
from gric_ray.models.native.layers import (
    GELU_MINIMUM,
    MLP_ZERO_POINT,
    QUICK_GELU,
    QUICK_GELU_SLOPE,
    ZERO_POINT,
    Affine,
    Shape,
)
from gric_ray.models.native.torch_blocks import ACTIVATIONS, NO_ACTIVATION

AddLayer = Callable[[Tensor, Tensor], object]  # takes the residual stream and the layer's inputs


class Int8Steps:
    """The `BlockSteps` of one block. `weights` has names such as `query.bias`, and is for images of `rows` tokens.

    Unquantised attention runs in fp32, and an unquantised MLP in `mlp_dtype`.
    """

    def __init__(self, weights: Mapping[str, Array], shape: Shape, rows: int, mlp_dtype: torch.dtype) -> None:
        attention, mlp = (_Layers(weights, shape, rows, dtype) for dtype in (torch.float32, mlp_dtype))
        # As in `fold_scales`, constant factors move into the weights.
        query_scale = (len(weights["query.bias"]) // shape.heads) ** -0.5
        slope = QUICK_GELU_SLOPE if shape.activation == QUICK_GELU else 1.0
        qkv_factors = {"query": query_scale, "key": 1.0, "value": 1.0}
        self._project = attention.after_norm("attention_norm", qkv_factors, NO_ACTIVATION, torch.bfloat16)
        self._up = mlp.after_norm("mlp_norm", {"up": slope}, ACTIVATIONS[shape.activation], torch.float32)
        self._out = attention.into_residual("out", ZERO_POINT, 1.0)
        self._down = mlp.into_residual("down", MLP_ZERO_POINT, slope)

    def project(self, x: Tensor) -> Tensor:
        return self._project(x)

    def add_attention(self, x: Tensor, attended: Tensor) -> None:
        self._out(x, attended)

    def add_mlp(self, x: Tensor) -> None:
        self._down(x, self._up(x))


class _Layers:
    """Builds a block's layers as functions. Those that are not quantised run in `dtype`."""

    def __init__(self, weights: Mapping[str, Array], shape: Shape, rows: int, dtype: torch.dtype) -> None:
        self._weights, self._epsilon, self._rows, self._dtype = weights, shape.epsilon, rows, dtype

    def after_norm(self, norm: str, layers: dict[str, float], post_op: tuple[str, str], output: torch.dtype) -> Linear:
        """Normalise, and apply the concatenated `layers`, each multiplied by its factor."""
        gain, shift = (torch.tensor(self._weights[f"{norm}.{name}"]) for name in ("weight", "bias"))
        bias, epsilon = self._joined("bias", layers), self._epsilon
        if f"{next(iter(layers))}.scale" not in self._weights:
            linear = self._float_linear(Affine(self._joined("weight", layers), bias), post_op)
            return lambda x: linear(layer_norm(x, gain.shape, gain, shift, epsilon))
        integers = np.concatenate([self._weights[f"{layer}.weight"].T for layer in layers])
        product = int8_linear(
            self._rows, Affine(integers, bias), self._joined("scale", layers), ZERO_POINT, post_op, output
        )
        shift += ZERO_POINT + 0.5  # the half makes truncation round
        return lambda x: product(_truncated(layer_norm(x, gain.shape, gain, shift, epsilon).clamp_(0, 255)))

    def into_residual(self, layer: str, zero: int, input_factor: float) -> AddLayer:
        """Apply a layer and add the result to the residual stream. In int8, each token gets a scale of its own.

        The inputs are `input_factor` times those that the weights were made for, and are overwritten.
        """
        weight, bias = self._weights[f"{layer}.weight"], self._weights[f"{layer}.bias"]
        if f"{layer}.scale" not in self._weights:
            linear = self._float_linear(Affine(weight / input_factor, bias), NO_ACTIVATION)
            return lambda x, inputs: x.add_(linear(inputs))
        scale, shift = self._weights[f"{layer}.scale"] / input_factor, torch.tensor(bias)
        product = int8_linear(self._rows, Affine(weight.T, 0 * bias), scale, zero, NO_ACTIVATION, torch.float32)
        offset = torch.full(weight.shape[:1], zero + 0.5)
        is_symmetric = zero == ZERO_POINT
        min_step = 1e-12 if is_symmetric else -GELU_MINIMUM * input_factor / zero

        def add(x: Tensor, inputs: Tensor) -> None:
            inputs = inputs.float()
            top = (inputs.abs() if is_symmetric else inputs).amax(dim=-1, keepdim=True)
            step = top.div_(255 - zero).clamp_(min=min_step)
            levels = _truncated(torch.addcmul(offset, inputs, step.reciprocal(), out=inputs))
            x.addcmul_(product(levels), step).add_(shift)

        return add

    def _float_linear(self, layer: Affine, post_op: tuple[str, str]) -> Linear:
        linear = packed_linear(self._dtype, self._rows, layer, post_op)
        return lambda x: torch.stack([linear(image) for image in x])

    def _joined(self, name: str, layers: dict[str, float]) -> Array:
        return np.concatenate([self._weights[f"{layer}.{name}"] * factor for layer, factor in layers.items()])


def _truncated(levels: Tensor) -> Tensor:
    """Cast to uint8 in NumPy, which does it twice as fast as torch."""
    with np.errstate(invalid="ignore"):  # a NaN stays in the residual stream, and so reaches the embedding
        return torch.from_numpy(levels.numpy().astype(np.uint8))
