"""How a worker is to run a model: small enough to send to it, and free of torch until it is started."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from gric_ray.embeddings.spec import EncoderSpec
from gric_ray.errors import InputError
from gric_ray.fitting.rows import Array

if TYPE_CHECKING:
    import torch


class Runtime(Protocol):
    batch_size: int  # how many images are worth gathering for one call

    def __call__(self, images: Sequence[Array]) -> Array:
        """uint8 (height, width, 3) images to (n, d) float32."""


@dataclass(frozen=True, kw_only=True)
class Encoder:
    spec: EncoderSpec
    threads: int = 1
    on_gpu: bool = False
    batch_size: int = 256
    compile: bool = False

    def start(self) -> Runtime:
        from gric_ray.encoders import onnx_runtime

        suits_onnx = not self.on_gpu and self.spec.precision in ("fp32", "int8")
        if self.spec.preprocessing.patch:
            if self.spec.precision == "int8":
                raise InputError("int8 needs a model with a fixed input size")
            suits_onnx = False
        return (suits_onnx and onnx_runtime.start(self.spec, self.threads)) or self.start_torch()

    def start_torch(self) -> Runtime:
        from gric_ray.encoders.torch_runtime import TorchRuntime
        from gric_ray.encoders.tower import load_tower

        device = self.claim_device()
        batch_size = self.batch_size if self.on_gpu else 4  # on a CPU, more falls out of the cache
        return TorchRuntime(load_tower(self.spec), device, self.spec.precision, batch_size, compile=self.compile)

    def claim_device(self) -> "torch.device":
        import torch

        torch.set_num_threads(self.threads)
        return torch.device("cuda" if self.on_gpu and torch.cuda.is_available() else "cpu")
