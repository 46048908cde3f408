"""Runs a tower's blocks in ONNX Runtime, in fp32 or int8. Once a machine has prepared a model, this needs no torch."""

from collections.abc import Callable, Mapping
from pathlib import Path

import onnxruntime
import safetensors.numpy

from gric_ray.data.rows import Array
from gric_ray.models.cache import cached
from gric_ray.models.native.layers import ROTATION, Transformer
from gric_ray.models.native.runtime import Blocks, TowerRunner

_RECIPE = 1
_GRAPH, _WEIGHTS = "blocks.onnx", "weights.safetensors"


def fp32_runner(tower: Transformer, threads: int) -> TowerRunner:
    """Prepare a tower to run in fp32."""
    weights = {
        f"{at}.{layer}.{name}": array
        for at, block in enumerate(tower.blocks)
        for layer, affine in vars(block).items()
        for name, array in vars(affine).items()
    }
    return TowerRunner(tower, start_session(tower, weights, threads))


def int8_runner(tower: Transformer, quantised: Mapping[str, Array], threads: int) -> TowerRunner:
    """Prepare a tower to run in int8, with the weights from `quantisation.quantise`."""
    weights = {name: array for name, array in quantised.items() if name != ROTATION}
    return TowerRunner(tower.rotated(quantised[ROTATION]), start_session(tower, weights, threads))


def cached_quantised_weights(tower: Transformer, key: object, probes: Callable[[], Array]) -> dict[str, Array]:
    """Quantise a tower once per machine. `probes` is called only if the result is not cached."""

    def build(folder: Path) -> None:
        from gric_ray.models.native.quantisation import quantise  # imports torch

        safetensors.numpy.save_file(quantise(tower, probes()), folder / _WEIGHTS)

    return safetensors.numpy.load_file(cached("int8", (_RECIPE, key), build) / _WEIGHTS)


def start_session(tower: Transformer, weights: Mapping[str, Array], threads: int) -> Blocks:
    """Load the blocks that `weights` has, which are numbered from 0, into ONNX Runtime."""
    kinds = {name: (array.dtype.name, array.shape) for name, array in sorted(weights.items())}
    plan = (tower.shape, tower.stem.positions.shape, kinds)

    def build(folder: Path) -> None:
        from gric_ray.models.native.onnx_graph import build_graph  # onnx takes a second to import

        (folder / _GRAPH).write_bytes(build_graph(*plan))

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
    options.add_external_initializers(list(weights), values)  # the session copies them
    graph = (cached("graphs", (_RECIPE, plan), build) / _GRAPH).read_bytes()
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda batches: [session.run(None, {"tokens": x})[0].reshape(len(x), -1, x.shape[2]) for x in batches]
