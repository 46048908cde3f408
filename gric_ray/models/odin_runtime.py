"""Computes ODIN's scores, which need gradients through the model. `detection/methods/odin.py` holds its settings."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from gric_ray.data.rows import Array
from gric_ray.detection.methods import Method
from gric_ray.detection.methods.masked import Masked
from gric_ray.detection.methods.odin import Odin
from gric_ray.models.backends.tower import Tower, load_tower
from gric_ray.models.devices import to_device
from gric_ray.models.encoder import Encoder


class OdinRuntime:
    """Maps images to their (n, 1) ODIN scores.

    It always runs in fp32: at temperature 1000, half precision rounds the gradient to zero.
    """

    @classmethod
    def start(cls, encoder: Encoder, method: Method) -> Self:
        return cls(load_tower(encoder.spec), method, encoder.claim_device(), unit_length=encoder.spec.has_text)

    def __init__(self, tower: Tower, method: Method, device: torch.device, *, unit_length: bool) -> None:
        odin = method.inner if isinstance(method, Masked) else method
        if not isinstance(odin, Odin):
            raise TypeError(f"{type(odin).__name__} does not work from pixels")
        self._device = device
        self._tower, self._odin, self._unit_length = to_device(tower, device), odin, unit_length
        self._weight, self._bias = (torch.tensor(a) for a in (odin.head.weight, odin.head.bias))
        self._unmasked = torch.ones_like(self._weight[0])
        if isinstance(method, Masked):
            self._unmasked[method.mask.coordinates.tolist()] = 0
        self.batch_size = 1 if device.type == "cpu" else 16

    def __call__(self, images: Sequence[Array]) -> Array:
        pixels = torch.from_numpy(np.stack(images)).to(self._device).float().requires_grad_()
        (gradient,) = torch.autograd.grad(self._log_confidence(pixels).sum(), pixels)
        with torch.no_grad():
            # ε is a share of the full range of grey levels.
            perturbed = pixels + 255 * self._odin.epsilon * gradient.sign()
            return -self._log_confidence(perturbed).exp().float().numpy()[:, None]

    def _log_confidence(self, pixels: torch.Tensor) -> torch.Tensor:
        # The head runs on the CPU, since Apple's GPUs have no float64.
        h = self._tower(pixels).cpu().double() * self._unmasked
        if self._unit_length:
            h = torch.nn.functional.normalize(h)
        logits = (h @ self._weight.T + self._bias) / self._odin.temperature
        return logits.log_softmax(dim=1).max(dim=1).values
