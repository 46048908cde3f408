"""The blocks as a graph of ONNX Runtime's fused operators. It names its weights, and holds none.

A layer in int8 has a `scale` beside its `weight` and `bias`; `rounding.py` makes them. What leaves a norm is then in
levels already. What attention and the activation give is scaled token by token.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from gric_ray.models.native.layers import GELU, MIDDLE, QUICK_GELU, TANH_GELU, Shape

_FUSED = "com.microsoft"
_ACTIVATIONS = {TANH_GELU: "FastGelu", QUICK_GELU: "QuickGelu", GELU: "Gelu"}

# Most of an MLP's units are off. Their zero must be one of the 256 levels: an error that they share adds up.
_ZERO_LEVEL = 20
_LOWEST = -0.1701  # of any GELU


def graph_of(shape: Shape, tokens: tuple[int, ...], weights: Mapping[str, tuple[str, tuple[int, ...]]]) -> bytes:
    """The `weights` have a type and a shape, and names such as `3.query.bias`. The input is n times `tokens`."""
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
    def __init__(
        self, shape: Shape, tokens: tuple[int, ...], weights: Mapping[str, tuple[str, tuple[int, ...]]]
    ) -> None:
        self._shape, self._tokens, self._weights = shape, tokens, weights
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        for name, (kind, sizes) in weights.items():
            outside = TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(np.dtype(kind)), dims=sizes)
            outside.data_location = TensorProto.EXTERNAL
            outside.external_data.add(key="location", value="memory")
            self.constants.append(outside)

    def block(self, x: str, block: str, only: int | None) -> str:
        heads = self._after_norm(x, f"{block}attention_norm", [block + name for name in ("query", "key", "value")])
        mixed = self._node(
            "MultiHeadAttention", *map(self._as_tokens, heads), domain=_FUSED, num_heads=self._shape.heads
        )
        if only is None:
            mixed = self.as_rows(mixed)
        else:
            x, mixed = (
                self._node("Gather", rows, self._constant(only), axis=1) for rows in (self._as_tokens(x), mixed)
            )
        x = self._node("Add", x, self._by_token(mixed, f"{block}out", MIDDLE))
        (wide,) = self._after_norm(x, f"{block}mlp_norm", [f"{block}up"])
        wide = self._node(_ACTIVATIONS[self._shape.activation], wide, domain=_FUSED)
        return self._node("Add", x, self._by_token(wide, f"{block}down", _ZERO_LEVEL))

    def as_rows(self, x: str) -> str:
        return self._node("Reshape", x, self._constant([-1, self._tokens[1]]))

    def _as_tokens(self, x: str) -> str:
        return self._node("Reshape", x, self._constant([-1, *self._tokens]))

    def _after_norm(self, x: str, norm: str, layers: list[str]) -> list[str]:
        x = self._node("LayerNormalization", x, f"{norm}.weight", f"{norm}.bias", epsilon=self._shape.epsilon)
        if f"{layers[0]}.scale" not in self._weights:
            return [self._in_floats(x, layer) for layer in layers]
        levels = self._node("QuantizeLinear", x, self._constant(1, np.float32), self._constant(MIDDLE, np.uint8))
        return [self._in_integers(levels, MIDDLE, layer, f"{layer}.bias") for layer in layers]

    def _by_token(self, x: str, layer: str, zero: int) -> str:
        if f"{layer}.scale" not in self._weights:
            return self._in_floats(x, layer)
        along, least = self._constant([1]), 1e-12 if zero == MIDDLE else -_LOWEST / zero
        top = self._node("ReduceMax", self._node("Abs", x) if zero == MIDDLE else x, along, keepdims=0)
        step = self._node("Div", top, self._constant(255 - zero, np.float32))
        step = self._node("Max", step, self._constant(least, np.float32))
        zeros = self._node("Expand", self._constant(zero, np.uint8), self._node("Shape", step))
        product = self._in_integers(self._node("QuantizeLinear", x, step, zeros, axis=0), zero, layer, "")
        return self._node("Add", self._node("Mul", product, self._node("Unsqueeze", step, along)), f"{layer}.bias")

    def _in_floats(self, x: str, layer: str) -> str:
        return self._node("Gemm", x, f"{layer}.weight", f"{layer}.bias", transB=1)

    def _in_integers(self, levels: str, zero: int, layer: str, bias: str) -> str:
        scales, zeros = (self._constant(1, np.float32), f"{layer}.scale"), (self._constant(zero, np.uint8), "")
        return self._node("MatMulIntegerToFloat", levels, f"{layer}.weight", *scales, *zeros, bias, domain=_FUSED)

    def _constant(self, value: Any, kind: type = np.int64) -> str:
        self.constants.append(numpy_helper.from_array(np.array(value, kind), f"constant {len(self.constants)}"))
        return self.constants[-1].name

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [f"result {len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]
