"""Runs vision towers that `models/native` does not support in ONNX Runtime. Each is converted once per machine."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array, l2_normalise
from gric_ray.errors import InputError, first_line
from gric_ray.models.cache import cached

log = logging.getLogger(__name__)

_MODEL, _EXPORT_ERROR = "model.onnx", "refused.txt"
_RECIPE = 1


class OnnxRuntime:
    """Embeds images with an ONNX model, one at a time.

    On a CPU that is as fast as any batch, and no image's embedding depends on the others in its batch.
    """

    batch_size = 16  # batching only spreads the overhead around the model

    def __init__(self, path: Path, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def __call__(self, images: Sequence[Array]) -> Array:
        return np.concatenate([self.session.run(None, {"pixels": image[None]})[0] for image in images])


def start(spec: EncoderSpec, threads: int) -> OnnxRuntime | None:
    """Start the model in ONNX Runtime, converting it first if it is not cached.

    Returns None for an fp32 model that does not convert, so that the caller can fall back to PyTorch.
    """
    key = (_RECIPE, spec.fingerprint, spec.preprocessing)
    folder = cached("onnx-fp32", key, lambda to: _export(spec, to))
    if (folder / _EXPORT_ERROR).exists():
        why = (folder / _EXPORT_ERROR).read_text()
        if spec.precision == "int8":
            raise InputError(f"int8 needs a model that converts to ONNX: {why}")
        log.warning("The model does not convert to ONNX (%s), so PyTorch runs it, which is slower.", why)
        return None
    if spec.precision == "int8":
        from gric_ray.models.backends.onnx_quantisation import quantise

        exact = folder / _MODEL
        folder = cached("onnx-int8", key, lambda to: quantise(exact, to / _MODEL, spec.preprocessing))
    return OnnxRuntime(folder / _MODEL, threads)


def _export(spec: EncoderSpec, folder: Path) -> None:
    """Convert the model to ONNX and check its output. On failure, the reason is written to the folder instead."""
    import torch

    from gric_ray.models.backends.tower import load_tower

    tower = load_tower(spec)
    probe = np.random.default_rng(0).integers(0, 256, (1, *spec.preprocessing.crop, 3), dtype=np.uint8)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            example = (torch.from_numpy(probe),)
            torch.onnx.export(tower, example, folder / _MODEL, input_names=["pixels"], dynamo=True, verbose=False)
        converted, original = OnnxRuntime(folder / _MODEL, 1)(list(probe)), tower(*example).numpy()
        if not (l2_normalise(converted) * l2_normalise(original)).sum() > 0.99999:
            raise ValueError("the converted model gives other embeddings")
    except (OSError, MemoryError):
        raise
    except Exception as error:  # the exporter has no common exception for what it does not support
        (folder / _EXPORT_ERROR).write_text(first_line(error))
