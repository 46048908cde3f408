"""Chooses and starts the runtime that embeds images on a worker."""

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
from gric_ray.models.native.loading import read_vision
from gric_ray.models.native.start import start_native

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

MAX_THREADS = 16  # for a model that has a machine to itself


class Runtime(Protocol):
    """A started model that embeds images."""

    batch_size: int  # how many images are worth gathering for one call

    def __call__(self, images: Sequence[Array]) -> Array:
        """Map uint8 (height, width, 3) images to (n, d) float32 embeddings."""


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """The settings for running a model, small enough to send to a worker and free of torch until started.

    Each runtime is imported only when it is chosen, because the import takes a second or more.
    """

    spec: EncoderSpec
    threads: int = 1
    on_gpu: bool = False
    batch_size: int = 256
    compile: bool = False

    def start(self) -> Runtime:
        """Load the model into the fastest runtime for this device and precision."""
        runtime = self.start_torch() if self.on_gpu else self._start_on_cpu()
        if self.spec.precision != "fp16":
            return runtime
        return Fp32Fallback(runtime, replace(self, spec=replace(self.spec, precision="fp32"), compile=False).start)

    def start_torch(self) -> Runtime:
        """Load the model into PyTorch, which can run any model on any device."""
        from gric_ray.models.backends.torch_runtime import TorchRuntime
        from gric_ray.models.backends.tower import load_tower

        device = self.claim_device()
        batch_size = self.batch_size if self.on_gpu else 4  # on a CPU, more falls out of the cache
        return TorchRuntime(load_tower(self.spec), device, self.spec.precision, batch_size, compile=self.compile)

    def claim_device(self) -> "torch.device":
        """Set torch's thread count and return the device, falling back to the CPU if the GPU is unusable."""
        import torch

        torch.set_num_threads(self.threads)
        # By default, NVIDIA GPUs round the inputs of an fp32 convolution to 10 bits of mantissa.
        torch.backends.cudnn.allow_tf32 = False
        kind, why_not = usable_gpu() if self.on_gpu else (CPU, None)
        if why_not:
            log.warning("An encoder cannot use its GPU (%s), and runs on the CPU.", why_not)
        return torch.device(kind)

    def _start_on_cpu(self) -> Runtime:
        spec, precision = self.spec, self.spec.precision
        if precision == "fp16" or (precision == "bf16" and not cpu.has_bf16()):
            log.warning("This processor has no %s, so it is imitated, which is slower than fp32.", precision)
        if precision != "int8" or spec.recipe == NATIVE_INT8:
            # BLAS rounds differently with more threads, and int8 magnifies a weight's last digit into another score.
            with cpu.numpy_threads().limit(limits=1):
                if tower := read_vision(checkpoint_of(spec).folder, spec.preprocessing.crop):
                    return start_native(tower, spec, self.threads)
        if precision == "int8" and spec.preprocessing.patch:
            raise InputError("int8 needs a model with a fixed input size")
        if precision in ("fp32", "int8") and not spec.preprocessing.patch:
            from gric_ray.models.backends import onnx_runtime

            return onnx_runtime.start(spec, self.threads) or self.start_torch()
        return self.start_torch()


class Fp32Fallback:
    """Wraps an fp16 runtime, and embeds an image again in fp32 if it overflows fp16's maximum of 65,504."""

    def __init__(self, half: Runtime, start_exact: Callable[[], Runtime]) -> None:
        self._half, self._exact, self.batch_size = half, functools.cache(start_exact), half.batch_size

    def __call__(self, images: Sequence[Array]) -> Array:
        vectors = self._half(images)
        if overflowed := np.flatnonzero(~np.isfinite(vectors).all(axis=1)).tolist():
            log.warning("fp16 overflows on some images, which are embedded again in fp32; --precision bf16 avoids it.")
            vectors[overflowed] = self._exact()([images[row] for row in overflowed])
        return vectors
