"""How a worker is to run a model: small enough to send to it, and free of torch until it is started."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gric_ray.detectors import Method
from gric_ray.encoders.spec import EncoderSpec
from gric_ray.fitting.rows import Array


class Runtime(Protocol):
    batch_size: int  # how many images are worth gathering for one call

    def __call__(self, images: Sequence[Array]) -> Array:
        """uint8 (height, width, 3) images to (n, d) float32."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """With `pixel_method` (odin), the runtime gives that method's score, as (n, 1), in place of embeddings."""

    spec: EncoderSpec
    threads: int = 1
    on_gpu: bool = False
    batch_size: int = 256
    compile: bool = False
    pixel_method: Method | None = None

    def start(self) -> Runtime:
        from gric_ray.encoders import onnx_runtime

        suits_onnx = not self.on_gpu and not self.pixel_method and self.spec.precision in ("fp32", "int8")
        return (suits_onnx and onnx_runtime.start(self.spec, self.threads)) or self._start_torch()

    def _start_torch(self) -> Runtime:
        import torch

        from gric_ray.encoders.odin import OdinRuntime
        from gric_ray.encoders.torch_runtime import TorchRuntime
        from gric_ray.encoders.tower import load_tower

        torch.set_num_threads(self.threads)
        device = torch.device("cuda" if self.on_gpu and torch.cuda.is_available() else "cpu")
        if self.pixel_method:
            return OdinRuntime(load_tower(self.spec), self.pixel_method, device, unit_length=self.spec.has_text)
        batch_size = self.batch_size if self.on_gpu else 4  # on a CPU, more falls out of the cache
        return TorchRuntime(load_tower(self.spec), device, self.spec.precision, batch_size, compile=self.compile)
