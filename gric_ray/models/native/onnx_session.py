"""The blocks in ONNX Runtime, in fp32 or int8. Once a machine has prepared a model, this needs no torch."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import onnxruntime
import safetensors.numpy

from gric_ray.data.rows import Array
from gric_ray.models.cache import cached
from gric_ray.models.native.layers import TURN, Transformer
from gric_ray.models.native.runtime import Blocks, Ends

_RECIPE = 1
_GRAPH, _WEIGHTS = "blocks.onnx", "weights.safetensors"


def in_fp32(tower: Transformer, threads: int) -> Ends:
    weights = {
        f"{at}.{layer}.{name}": array
        for at, block in enumerate(tower.blocks)
        for layer, affine in vars(block).items()
        for name, array in vars(affine).items()
    }
    return Ends(tower, _blocks(tower, weights, threads))


def in_int8(tower: Transformer, rounded: Mapping[str, Array], threads: int) -> Ends:
    turned = replace(tower, stem=tower.stem.turned(rounded[TURN]), pool=tower.pool.turned(rounded[TURN]))
    return Ends(turned, _blocks(tower, {name: array for name, array in rounded.items() if name != TURN}, threads))


def rounded_once(tower: Transformer, key: object, probes: Callable[[], Array]) -> dict[str, Array]:
    def build(folder: Path) -> None:
        from gric_ray.models.native.quantisation import rounded  # imports torch

        safetensors.numpy.save_file(rounded(tower, probes()), folder / _WEIGHTS)

    return safetensors.numpy.load_file(cached("int8", (_RECIPE, key), build) / _WEIGHTS)


def _blocks(tower: Transformer, weights: Mapping[str, Array], threads: int) -> Blocks:
    kinds = {name: (array.dtype.name, array.shape) for name, array in sorted(weights.items())}
    plan = (tower.shape, tower.stem.positions.shape, kinds)

    def build(folder: Path) -> None:
        from gric_ray.models.native.onnx_graph import graph_of  # onnx takes a second to import

        (folder / _GRAPH).write_bytes(graph_of(*plan))

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
    options.add_external_initializers(list(weights), values)  # the session copies them
    graph = (cached("graphs", (_RECIPE, plan), build) / _GRAPH).read_bytes()
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda batch: session.run(None, {"tokens": batch})[0].reshape(len(batch), -1, batch.shape[2])
