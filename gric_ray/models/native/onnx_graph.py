"""Builds an ONNX graph of a tower's blocks, from ONNX Runtime's fused operators.

The graph refers to its weights by name, and holds none. An int8 layer has a `scale` beside its `weight` and `bias`, all
made by `quantisation.py`. A norm's output is then already scaled to int8 levels, while the outputs of attention and of
the activation are scaled token by token.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from gric_ray.models.native.layers import GELU, GELU_MINIMUM, MLP_ZERO_POINT, QUICK_GELU, TANH_GELU, ZERO_POINT, Shape

_FUSED = "com.microsoft"
_ACTIVATIONS = {TANH_GELU: "FastGelu", QUICK_GELU: "QuickGelu", GELU: "Gelu"}


def build_graph(shape: Shape, tokens: tuple[int, ...], weights: Mapping[str, tuple[str, tuple[int, ...]]]) -> bytes:
    """Return the serialised ONNX model, whose input has the shape (n, *tokens).

    `weights` maps names such as `3.query.bias` to a dtype and a shape.
    """
    graph, blocks = _Graph(shape, tokens, weights), sum(name.endswith(".query.bias") for name in weights)
    x = graph.as_rows("tokens")
    for at in range(blocks):
        x = graph.block(x, f"{at}.", shape.pooled if at == blocks - 1 else None)
    given = helper.make_tensor_value_info("tokens", TensorProto.FLOAT, ["n", *tokens])
    made = helper.make_tensor_value_info(x, TensorProto.FLOAT, None)
    versions = [helper.make_opsetid("", 18), helper.make_opsetid(_FUSED, 1)]
    whole = helper.make_graph(graph.nodes, "blocks", [given], [made], graph.constants)
    return bytes(helper.make_model(whole, opset_imports=versions, ir_version=8).SerializeToString())


class _Graph:
    """Collects the nodes and constants of the graph. Its methods take and return tensor names."""

    def __init__(
        self, shape: Shape, tokens: tuple[int, ...], weights: Mapping[str, tuple[str, tuple[int, ...]]]
    ) -> None:
        self._shape, self._tokens, self._weights = shape, tokens, weights
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        for name, (kind, sizes) in weights.items():
            external = TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(np.dtype(kind)), dims=sizes)
            external.data_location = TensorProto.EXTERNAL
            external.external_data.add(key="location", value="memory")
            self.constants.append(external)

    def block(self, x: str, block: str, only: int | None) -> str:
        """Add one transformer block. If `only` is a token's index, the other tokens are dropped after attention."""
        heads = self._norm_then_linear(
            x, f"{block}attention_norm", [block + name for name in ("query", "key", "value")]
        )
        attended = self._node(
            "MultiHeadAttention", *map(self._as_tokens, heads), domain=_FUSED, num_heads=self._shape.heads
        )
        if only is None:
            attended = self.as_rows(attended)
        else:
            x, attended = (
                self._node("Gather", rows, self._constant(only), axis=1) for rows in (self._as_tokens(x), attended)
            )
        x = self._node("Add", x, self._linear_scaled_per_token(attended, f"{block}out", ZERO_POINT))
        (hidden,) = self._norm_then_linear(x, f"{block}mlp_norm", [f"{block}up"])
        hidden = self._node(_ACTIVATIONS[self._shape.activation], hidden, domain=_FUSED)
        return self._node("Add", x, self._linear_scaled_per_token(hidden, f"{block}down", MLP_ZERO_POINT))

    def as_rows(self, x: str) -> str:
        return self._node("Reshape", x, self._constant([-1, self._tokens[1]]))

    def _as_tokens(self, x: str) -> str:
        return self._node("Reshape", x, self._constant([-1, *self._tokens]))

    def _norm_then_linear(self, x: str, norm: str, layers: list[str]) -> list[str]:
        x = self._node("LayerNormalization", x, f"{norm}.weight", f"{norm}.bias", epsilon=self._shape.epsilon)
        if f"{layers[0]}.scale" not in self._weights:
            return [self._float_linear(x, layer) for layer in layers]
        levels = self._node("QuantizeLinear", x, self._constant(1, np.float32), self._constant(ZERO_POINT, np.uint8))
        return [self._int8_linear(levels, ZERO_POINT, layer, f"{layer}.bias") for layer in layers]

    def _linear_scaled_per_token(self, x: str, layer: str, zero: int) -> str:
        if f"{layer}.scale" not in self._weights:
            return self._float_linear(x, layer)
        along, least = self._constant([1]), 1e-12 if zero == ZERO_POINT else -GELU_MINIMUM / zero
        top = self._node("ReduceMax", self._node("Abs", x) if zero == ZERO_POINT else x, along, keepdims=0)
        step = self._node("Div", top, self._constant(255 - zero, np.float32))
        step = self._node("Max", step, self._constant(least, np.float32))
        zeros = self._node("Expand", self._constant(zero, np.uint8), self._node("Shape", step))
        product = self._int8_linear(self._node("QuantizeLinear", x, step, zeros, axis=0), zero, layer, "")
        return self._node("Add", self._node("Mul", product, self._node("Unsqueeze", step, along)), f"{layer}.bias")

    def _float_linear(self, x: str, layer: str) -> str:
        return self._node("Gemm", x, f"{layer}.weight", f"{layer}.bias", transB=1)

    def _int8_linear(self, levels: str, zero: int, layer: str, bias: str) -> str:
        scales, zeros = (self._constant(1, np.float32), f"{layer}.scale"), (self._constant(zero, np.uint8), "")
        return self._node("MatMulIntegerToFloat", levels, f"{layer}.weight", *scales, *zeros, bias, domain=_FUSED)

    def _constant(self, value: Any, kind: type = np.int64) -> str:
        self.constants.append(numpy_helper.from_array(np.array(value, kind), f"constant {len(self.constants)}"))
        return self.constants[-1].name

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [f"result {len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]
