"""Wraps a vision model so that it takes uint8 pixels, and normalises them on the device."""

import torch

from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.models.checkpoints import checkpoint_of


class Tower(torch.nn.Module):
    """A vision model with its input normalisation, frozen for inference."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, model: torch.nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.model, self.preprocessing, self.dtype = model, preprocessing, torch.float32
        # Stored as a whole pixel row, since broadcasting three numbers at a time is ten times slower on a CPU.
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            self.register_buffer(name, torch.tensor([values] * preprocessing.crop[1], dtype=torch.float32))
        self.eval().requires_grad_(False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Map (n, height, width, 3) pixel values from 0 to 255 to (n, d) float32 embeddings."""
        normalised = ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        return self.model(normalised.to(self.dtype)).float()

    def to_fp16(self) -> None:
        self.model.half()
        self.dtype = torch.float16


def load_tower(spec: EncoderSpec) -> Tower:
    """Load a checkpoint's vision tower in fp32."""
    from gric_ray.models.families import family_of  # transformers takes seconds to import, and ONNX does without

    return Tower(family_of(checkpoint_of(spec).folder).vision_tower(), spec.preprocessing)
