"""The blocks in fp32, in ONNX Runtime, without torch."""

from dataclasses import fields
from pathlib import Path

import numpy as np
import onnxruntime

from gric_ray.encoders.cache import cached
from gric_ray.encoders.plain.parts import Transformer
from gric_ray.fitting.rows import Array

_RECIPE = 1


class Fp32Blocks:
    def __init__(self, tower: Transformer, threads: int) -> None:
        weights = {
            f"{at}.{layer.name}.{name}": array
            for at, block in enumerate(tower.blocks)
            for layer in fields(block)
            for name, array in vars(getattr(block, layer.name)).items()
        }
        plan = (tower.shape, len(tower.blocks), tower.stem.positions.shape, {n: w.shape for n, w in weights.items()})

        def build(folder: Path) -> None:
            from gric_ray.encoders.plain.graph import graph_of  # onnx takes a second to import

            (folder / "blocks.onnx").write_bytes(graph_of(*plan))

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(weight) for weight in weights.values()]
        options.add_external_initializers(list(weights), values)
        graph = (cached("graphs", (_RECIPE, plan), build) / "blocks.onnx").read_bytes()
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def __call__(self, batch: Array) -> Array:
        return np.array([self._session.run(None, {"tokens": tokens})[0] for tokens in batch])
