"""Starts a native tower in the precision of a spec. Each engine is imported only when it is chosen."""

from collections.abc import Callable, Mapping

import numpy as np

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array
from gric_ray.models import cpu
from gric_ray.models.native.float_layers import with_float_layers
from gric_ray.models.native.layers import Transformer
from gric_ray.models.native.runtime import NativeRuntime, Patchifier, TowerRunner


def start_native(tower: Transformer, spec: EncoderSpec, threads: int) -> NativeRuntime:
    """Load a tower on the CPU."""
    if spec.precision == "int8":
        runner = int8_runner(tower, with_float_layers(int8_weights(tower, spec), tower, spec.float_layers), threads)
    elif spec.precision == "fp32":
        from gric_ray.models.native.onnx_session import fp32_runner

        runner = fp32_runner(tower, threads)
    else:
        from gric_ray.models.native.kernels import half_precision_runner

        runner = half_precision_runner(tower, spec.precision, threads)
    return NativeRuntime(runner, Patchifier(tower, spec.preprocessing))


def fastest_float() -> str:
    """Benchmark a matrix product to choose between fp32 and bf16.

    Having bf16 instructions is not enough: Intel's processors without AMX take twice as long for bf16 as for fp32.
    """

    def products() -> dict[str, Callable[[], object]]:
        from gric_ray.models.native.kernels import float_products

        return float_products()

    return cpu.fastest("products", products) if cpu.has_bf16() else "fp32"


def int8_runner(tower: Transformer, quantised: Mapping[str, Array], threads: int) -> TowerRunner:
    """Run int8 in PyTorch where bf16 is fast, since attention can then use it, and elsewhere in ONNX Runtime."""
    if fastest_float() == "bf16":
        from gric_ray.models.native import int8_products, kernels

        if int8_products.private_ops_work():
            return kernels.int8_runner(tower, quantised, threads)
    from gric_ray.models.native import onnx_session

    return onnx_session.int8_runner(tower, quantised, threads)


def int8_weights(tower: Transformer, spec: EncoderSpec) -> dict[str, Array]:
    """Quantise an image tower on the probe images, or fetch the result from the cache."""
    from gric_ray.models.native.onnx_session import cached_quantised_weights

    def probes() -> Array:
        from gric_ray.models.probe_images import probe_images

        patchify = Patchifier(tower, spec.preprocessing)
        return np.concatenate([patchify(image) for image in probe_images(spec.preprocessing, few=False)])

    return cached_quantised_weights(tower, (spec.fingerprint, spec.preprocessing), probes)
