"""How a worker is to run a model: small enough to send to it, and free of torch until it is started."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from gric_ray.data.embeddings.spec import NATIVE_INT8, EncoderSpec
from gric_ray.data.rows import Array
from gric_ray.errors import InputError
from gric_ray.models import cpu
from gric_ray.models.checkpoints import checkpoint_of
from gric_ray.models.devices import CPU, usable_gpu
from gric_ray.models.native.layers import Transformer
from gric_ray.models.native.loading import read_vision
from gric_ray.models.native.runtime import NativeRuntime, Patches

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


class Runtime(Protocol):
    batch_size: int  # how many images are worth gathering for one call

    def __call__(self, images: Sequence[Array]) -> Array:
        """uint8 (height, width, 3) images to (n, d) float32."""


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """A runtime is imported only when it is chosen: each takes a second or more."""

    spec: EncoderSpec
    threads: int = 1
    on_gpu: bool = False
    batch_size: int = 256
    compile: bool = False

    def start(self) -> Runtime:
        runtime = self.start_torch() if self.on_gpu else self._start_on_cpu()
        if self.spec.precision != "fp16":
            return runtime
        return _Rescued(runtime, replace(self, spec=replace(self.spec, precision="fp32"), compile=False).start)

    def start_torch(self) -> Runtime:
        from gric_ray.models.backends.torch_runtime import TorchRuntime
        from gric_ray.models.backends.tower import load_tower

        device = self.claim_device()
        batch_size = self.batch_size if self.on_gpu else 4  # on a CPU, more falls out of the cache
        return TorchRuntime(load_tower(self.spec), device, self.spec.precision, batch_size, compile=self.compile)

    def claim_device(self) -> "torch.device":
        import torch

        torch.set_num_threads(self.threads)
        kind, why_not = usable_gpu() if self.on_gpu else (CPU, None)
        if why_not:
            log.warning("An encoder cannot use its GPU (%s), and runs on the CPU.", why_not)
        return torch.device(kind)

    def _start_on_cpu(self) -> Runtime:
        spec, precision = self.spec, self.spec.precision
        if precision == "fp16" or (precision == "bf16" and not cpu.has_bf16()):
            log.warning("This processor has no %s, so it is imitated, which is slower than fp32.", precision)
        if (precision != "int8" or spec.recipe == NATIVE_INT8) and (tower := read_vision(checkpoint_of(spec).folder)):
            return self._start_native(tower)
        if precision == "int8" and spec.preprocessing.patch:
            raise InputError("int8 needs a model with a fixed input size")
        if precision in ("fp32", "int8") and not spec.preprocessing.patch:
            from gric_ray.models.backends import onnx_runtime

            return onnx_runtime.start(spec, self.threads) or self.start_torch()
        return self.start_torch()

    def _start_native(self, tower: Transformer) -> Runtime:
        spec = self.spec
        patches = Patches(tower, spec.preprocessing)
        if spec.precision in ("fp16", "bf16"):
            from gric_ray.models.native import kernels

            self.claim_device()
            return NativeRuntime(kernels.in_half(tower, spec.precision), patches)
        from gric_ray.models.native import onnx_session

        if spec.precision == "fp32":
            return NativeRuntime(onnx_session.in_fp32(tower, self.threads), patches)

        def probes() -> Array:
            from gric_ray.models.probe_images import probe_images

            return np.concatenate([patches(image) for image in probe_images(spec.preprocessing, few=False)])

        rounded = onnx_session.rounded_once(tower, (spec.fingerprint, spec.preprocessing), probes)
        return NativeRuntime(onnx_session.in_int8(tower, rounded, self.threads), patches)


class _Rescued:
    """fp16 ends at 65,504. An image that drives the model past that is embedded again in fp32."""

    def __init__(self, half: Runtime, start_exact: Callable[[], Runtime]) -> None:
        self._half, self._exact, self.batch_size = half, functools.cache(start_exact), half.batch_size

    def __call__(self, images: Sequence[Array]) -> Array:
        vectors = self._half(images)
        if spoiled := np.flatnonzero(~np.isfinite(vectors).all(axis=1)).tolist():
            log.warning("fp16 overflows on some images, which are embedded again in fp32; --precision bf16 avoids it.")
            vectors[spoiled] = self._exact()([images[row] for row in spoiled])
        return vectors
