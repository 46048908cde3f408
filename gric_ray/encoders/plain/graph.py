"""The blocks as a graph of ONNX Runtime's fused operators. It names its weights, and holds none."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from gric_ray.encoders.plain.parts import GELU, QUICK_GELU, TANH_GELU, Shape

_FUSED = "com.microsoft"
_ACTIVATIONS = {TANH_GELU: "FastGelu", QUICK_GELU: "QuickGelu", GELU: "Gelu"}


def graph_of(shape: Shape, blocks: int, tokens: tuple[int, ...], weights: Mapping[str, tuple[int, ...]]) -> bytes:
    """A weight is named as in `3.query.bias`. The input is `tokens`."""
    nodes: list[NodeProto] = []

    def node(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"result {len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def linear(x: str, name: str) -> str:
        return node("Gemm", x, f"{name}.weight", f"{name}.bias", transB=1)

    def norm(x: str, name: str) -> str:
        return node("LayerNormalization", x, f"{name}.weight", f"{name}.bias", epsilon=shape.epsilon)

    x = "tokens"
    for at in range(blocks):
        normed = norm(x, f"{at}.attention_norm")
        heads = [node("Unsqueeze", linear(normed, f"{at}.{name}"), "first") for name in ("query", "key", "value")]
        mixed = node("Squeeze", node("MultiHeadAttention", *heads, domain=_FUSED, num_heads=shape.heads), "first")
        if at == blocks - 1 and shape.pooled is not None:
            x, mixed = node("Gather", x, "pooled"), node("Gather", mixed, "pooled")
        x = node("Add", x, linear(mixed, f"{at}.out"))
        wide = node(_ACTIVATIONS[shape.activation], linear(norm(x, f"{at}.mlp_norm"), f"{at}.up"), domain=_FUSED)
        x = node("Add", x, linear(wide, f"{at}.down"))

    constants = [
        numpy_helper.from_array(np.array([n]), name) for name, n in (("first", 0), ("pooled", shape.pooled or 0))
    ]
    for name, sizes in weights.items():
        constants.append(TensorProto(name=name, data_type=TensorProto.FLOAT, dims=sizes))
        constants[-1].data_location = TensorProto.EXTERNAL
        constants[-1].external_data.add(key="location", value="memory")
    given = helper.make_tensor_value_info("tokens", TensorProto.FLOAT, tokens)
    made = helper.make_tensor_value_info(x, TensorProto.FLOAT, None)
    versions = [helper.make_opsetid("", 17), helper.make_opsetid(_FUSED, 1)]
    graph = helper.make_graph(nodes, "blocks", [given], [made], constants)
    return bytes(helper.make_model(graph, opset_imports=versions, ir_version=8).SerializeToString())
