"""Starts a native tower in the precision of a spec. Each engine is imported only when it is chosen."""

import numpy as np

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array
from gric_ray.models.native.float_layers import with_float_layers
from gric_ray.models.native.layers import Transformer
from gric_ray.models.native.runtime import NativeRuntime, Patchifier


def start_native(tower: Transformer, spec: EncoderSpec, threads: int) -> NativeRuntime:
    """Load a tower on the CPU. Half precisions run in torch, whose threads the caller sets."""
    patchify = Patchifier(tower, spec.preprocessing)
    if spec.precision in ("fp16", "bf16"):
        from gric_ray.models.native import kernels

        return NativeRuntime(kernels.half_precision_runner(tower, spec.precision), patchify)
    from gric_ray.models.native import onnx_session

    if spec.precision == "fp32":
        return NativeRuntime(onnx_session.fp32_runner(tower, threads), patchify)
    weights = with_float_layers(int8_weights(tower, spec), tower, spec.float_layers)
    return NativeRuntime(onnx_session.int8_runner(tower, weights, threads), patchify)


def int8_weights(tower: Transformer, spec: EncoderSpec) -> dict[str, Array]:
    """Quantise an image tower on the probe images, or fetch the result from the cache."""
    from gric_ray.models.native.onnx_session import cached_quantised_weights

    def probes() -> Array:
        from gric_ray.models.probe_images import probe_images

        patchify = Patchifier(tower, spec.preprocessing)
        return np.concatenate([patchify(image) for image in probe_images(spec.preprocessing, few=False)])

    return cached_quantised_weights(tower, (spec.fingerprint, spec.preprocessing), probes)
