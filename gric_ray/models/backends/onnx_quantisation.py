"""Quantises the linear layers of an ONNX transformer to int8, with activations quantised image by image.

Plain dynamic quantisation loses too much accuracy on vision transformers. These measures recover it:
- the first block's MLP and the layer before it stay in fp32: on SigLIP they cause most of the error;
- outlier channels of the input are divided down, and the weights multiplied up (SmoothQuant, Xiao et al., 2023);
- an MLP's down-projection, whose tokens differ most in size, scales each token on its own;
- weights use as much of the 8 bits as AVX2's saturating pair sums allow, instead of a flat 7;
- the mean error of rounding the weights is added back as a bias.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.data.rows import Array
from gric_ray.errors import InputError
from gric_ray.models.probe_images import probe_images

_DOMAIN = "com.microsoft"


def quantise(source: Path, target: Path, preprocessing: Preprocessing) -> None:
    """Write an int8 version of the ONNX model `source` to `target`."""
    model = onnx.load(source)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}

    shapes = {
        node.output[0]: constants[node.input[1]].dims
        for node in graph.node
        if node.op_type == "MatMul" and node.input[1] in constants and len(constants[node.input[1]].dims) == 2
    }
    layers = list(shapes)
    first_mlp_end = next((number for number, layer in enumerate(layers) if _is_down_projection(*shapes[layer])), -1) + 1
    del layers[max(first_mlp_end - 3, 0) : first_mlp_end]
    inputs = sorted({node.input[0] for node in graph.node if node.output[0] in layers})
    if not inputs:
        raise InputError("int8 is for transformer models, and this one has no linear layers; use --precision fp32")
    statistics = _activation_statistics(source, target, inputs, preprocessing)

    readers = Counter(name for node in graph.node for name in node.input)
    biases = {
        node.input[0]: node
        for node in graph.node
        if node.op_type == "Add" and node.input[0] in layers and readers[node.input[0]] == 1
        if node.input[1] in constants and constants[node.input[1]].dims == shapes[node.input[0]][1:]
        if not _is_down_projection(*shapes[node.input[0]])
    }
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        if (out := node.output[0]) in layers:
            weight, bias = numpy_helper.to_array(constants[node.input[1]]), np.zeros(shapes[out][1], np.float32)
            if add := biases.get(out):  # folded into the int8 kernel
                out, bias = add.output[0], numpy_helper.to_array(constants[add.input[1]])
            nodes += _int8_layer(graph, node.input[0], out, weight, bias, *statistics[node.input[0]])
        elif not (node.op_type == "Add" and node.input[0] in biases):
            nodes.append(node)
    used = {name for node in nodes for name in node.input}
    kept = [tensor for tensor in graph.initializer if tensor.name in used]
    model.graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))
    model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    onnx.save(model, target, save_as_external_data=True, location=f"{target.name}.data")


def _is_down_projection(inputs: int, outputs: int) -> bool:
    return inputs >= 2 * outputs


def _activation_statistics(
    source: Path, beside: Path, names: list[str], preprocessing: Preprocessing
) -> dict[str, tuple[Array, Array]]:
    """Run the probe images, and return the per-channel mean and typical magnitude of each named tensor."""
    model = onnx.load(source)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    tapped = beside.with_name("tapped.onnx")
    onnx.save(model, tapped, save_as_external_data=True, location="tapped.data")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(tapped, options, ["CPUExecutionProvider"])
    runs = [session.run(names, {"pixels": image[None]}) for image in probe_images(preprocessing)]
    for path in beside.parent.glob("tapped.*"):
        path.unlink()
    statistics = {}
    for name, outputs in zip(names, zip(*runs, strict=True), strict=True):
        tokens = np.concatenate([output.reshape(-1, output.shape[-1]) for output in outputs])
        peak, rms = np.abs(tokens).max(axis=0), np.sqrt((tokens**2).mean(axis=0))
        statistics[name] = tokens.mean(axis=0), np.sqrt(np.maximum(peak, 1e-3) * np.maximum(rms, 1e-3))
    return statistics


def round_weights(weight: Array) -> tuple[Array, Array]:
    """Quantise (inputs, outputs) weights to int8. Returns the integers, and a scale for each output.

    AVX2 adds the products of two neighbouring inputs (up to 255 each) in 16 bits, so two neighbouring weights of one
    sign must not sum past 128.
    """
    pairs = np.pad(weight, ((0, len(weight) % 2), (0, 0))).reshape(-1, 2, weight.shape[1])
    largest_pair_sum = np.maximum(np.maximum(pairs, 0).sum(axis=1), np.maximum(-pairs, 0).sum(axis=1)).max(axis=0)
    scale = np.maximum(largest_pair_sum / 127, 1e-12).astype(np.float32)
    return np.round(weight / scale).astype(np.int8), scale


def _int8_layer(
    graph: onnx.GraphProto, source: str, out: str, weight: Array, bias: Array, mean: Array, size: Array
) -> Iterator[onnx.NodeProto]:
    """Yield the nodes that replace one linear layer. `mean` and `size` describe its input channels."""

    def constant(name: str, value: Array) -> str:
        graph.initializer.append(numpy_helper.from_array(value, f"{out}.{name}"))
        return f"{out}.{name}"

    smoothing = np.sqrt(size / np.maximum(np.abs(weight).max(axis=1), 1e-5)).astype(np.float32)
    smoothed = weight * smoothing[:, None]
    integers, scale = round_weights(smoothed)
    operands = [constant("weight", integers), constant("scale", scale)]
    yield helper.make_node("Mul", [source, constant("smoothing", 1 / smoothing)], [f"{out}.x"])

    if not _is_down_projection(*weight.shape):
        offset = constant("bias", (bias + (mean / smoothing) @ (smoothed - integers * scale)).astype(np.float32))
        yield helper.make_node("DynamicQuantizeMatMul", [f"{out}.x", *operands, "", offset], [out], domain=_DOMAIN)
        return
    floor = constant("floor", np.array(0.02 * (size / smoothing).max(), np.float32))
    yield helper.make_node("ReduceMax", [f"{out}.x", constant("axis", np.array([-1]))], [f"{out}.max"])
    yield helper.make_node("Max", [f"{out}.max", floor], [f"{out}.size"])
    yield helper.make_node("Div", [f"{out}.x", f"{out}.size"], [f"{out}.scaled"])
    yield helper.make_node("DynamicQuantizeMatMul", [f"{out}.scaled", *operands], [f"{out}.y"], domain=_DOMAIN)
    yield helper.make_node("Mul", [f"{out}.y", f"{out}.size"], [out])
