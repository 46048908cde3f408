"""Runs a vision tower in PyTorch, on GPUs and for any model that has no faster CPU backend."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch

from gric_ray.data.rows import Array
from gric_ray.errors import InputError, first_line
from gric_ray.models.backends.tower import Tower
from gric_ray.models.devices import is_out_of_memory, to_device

log = logging.getLogger(__name__)


class TorchRuntime:
    """Embeds images in batches, halving the batch size whenever the GPU runs out of memory.

    On CUDA it synchronises only after the last batch of a call, so each batch is copied while the previous one runs.
    """

    def __init__(
        self, tower: Tower, device: torch.device, precision: str, batch_size: int, *, compile: bool = False
    ) -> None:
        if precision == "fp16":
            tower.to_fp16()
        self._tower = to_device(tower, device)
        self._forward: Callable[[torch.Tensor], torch.Tensor] = self._compiled if compile else tower
        if compile:
            self._compiled_tower = torch.compile(tower, dynamic=False)
        self._device, self._bf16 = device, precision == "bf16"
        self._preprocessing = tower.preprocessing
        self._copy_stream = torch.cuda.Stream() if device.type == "cuda" else None
        self._step = batch_size
        self.batch_size = batch_size * (4 if self._copy_stream else 1)

    def __call__(self, images: Sequence[Array]) -> Array:
        while True:
            try:
                return self._embed(images)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self._step == 1:
                    raise InputError("the GPU has too little memory for one image; raise --gpus-per-actor") from None
            # Outside the handler, whose traceback would keep the failed batch's memory.
            self._step //= 2
            log.warning("A GPU ran out of memory, and continues with batches of %s (--batch-size).", self._step)
            (torch.mps if self._device.type == "mps" else torch.cuda).empty_cache()

    def _compiled(self, pixels: torch.Tensor) -> torch.Tensor:
        """Run the compiled model, or give up compiling if that fails, as it does on a machine with no C compiler."""
        from torch._dynamo.exc import TorchDynamoException  # takes a second to import

        # Each new shape would be compiled again, so a partial batch is filled up with copies of its last image.
        if missing := self._step - len(pixels):
            pixels = torch.cat([pixels, pixels[-1:].expand(missing, -1, -1, -1)])
        try:
            return self._compiled_tower(pixels)
        except TorchDynamoException as error:
            if is_out_of_memory(error):
                raise
            log.warning("torch.compile failed (%s), so the model runs without it (--compile).", first_line(error))
        self._forward = self._tower
        return self._tower(pixels)

    def _embed(self, images: Sequence[Array]) -> Array:
        outputs = []
        # bf16 keeps its sums in fp32 through autocast; with 8 bits of mantissa it needs them.
        with torch.inference_mode(), torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
            for start in range(0, len(images), self._step):
                batch = images[start : start + self._step]
                outputs.append(self._forward(self._upload(batch))[: len(batch)])
            return torch.cat(outputs).cpu().numpy()

    def _upload(self, images: Sequence[Array]) -> torch.Tensor:
        """Copy a batch to the device."""
        shape = (len(images), *self._preprocessing.crop, 3)
        # torch reuses pinned blocks, and only after the copies from them are done.
        staged = torch.empty(shape, dtype=torch.uint8, pin_memory=self._copy_stream is not None)
        rows = staged.numpy()
        for row, image in enumerate(images):
            if image.ndim == 3:
                np.copyto(rows[row], image)
        if self._copy_stream is None:
            return self._on_device(staged, images)
        compute = torch.cuda.current_stream()
        with torch.cuda.stream(self._copy_stream):
            pixels = self._on_device(staged, images)
        compute.wait_stream(self._copy_stream)
        pixels.record_stream(compute)
        return pixels

    def _on_device(self, staged: torch.Tensor, images: Sequence[Array]) -> torch.Tensor:
        """Move staged pixels to the device, and decode there any images that are still JPEG bytes."""
        pixels = staged.to(self._device, non_blocking=self._copy_stream is not None)
        if jpegs := [row for row, image in enumerate(images) if image.ndim == 1]:
            from gric_ray.data.decoding.gpu import decode_jpegs

            pixels[jpegs] = decode_jpegs([images[row] for row in jpegs], self._preprocessing, self._device)
        return pixels
