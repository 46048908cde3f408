"""Any vision tower in ONNX Runtime, for those that are not plain. It is converted once a machine, and cached."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array, unit
from gric_ray.errors import InputError, first_line
from gric_ray.models.cache import cached

log = logging.getLogger(__name__)

_MODEL, _REFUSED = "model.onnx", "refused.txt"
_RECIPE = 1


class OnnxRuntime:
    """One image a call: as fast as any batch on a CPU, and no image's embedding depends on its neighbours."""

    batch_size = 16  # gathered only so that the work around the model is done less often

    def __init__(self, path: Path, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def __call__(self, images: Sequence[Array]) -> Array:
        return np.concatenate([self.session.run(None, {"pixels": image[None]})[0] for image in images])


def start(spec: EncoderSpec, threads: int) -> OnnxRuntime | None:
    """None for an fp32 model that does not convert; PyTorch runs that."""
    key = (_RECIPE, spec.fingerprint, spec.preprocessing)
    folder = cached("onnx-fp32", key, lambda to: _export(spec, to))
    if (folder / _REFUSED).exists():
        why = (folder / _REFUSED).read_text()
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
        if not (unit(converted) * unit(original)).sum() > 0.99999:
            raise ValueError("the converted model gives other embeddings")
    except (OSError, MemoryError):
        raise
    except Exception as error:  # the exporter has no one error for what it does not support
        (folder / _REFUSED).write_text(first_line(error))
