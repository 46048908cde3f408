"""A vision tower that takes uint8 pixels, so that normalisation happens on the device."""

import torch

from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.models.checkpoints import checkpoint_of


class Tower(torch.nn.Module):
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, model: torch.nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.model, self.preprocessing, self.dtype = model, preprocessing, torch.float32
        # A whole row of each: broadcasting three numbers at a time is ten times slower on a CPU.
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            self.register_buffer(name, torch.tensor([values] * preprocessing.crop[1], dtype=torch.float32))
        self.eval().requires_grad_(False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """(n, height, width, 3) grey levels to (n, d) float32."""
        normalised = ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        return self.model(normalised.to(self.dtype)).float()

    def halve(self) -> None:
        self.model.half()
        self.dtype = torch.float16


def load_tower(spec: EncoderSpec) -> Tower:
    from gric_ray.models.families import family_of  # transformers takes seconds to import, and ONNX does without

    return Tower(family_of(checkpoint_of(spec).folder).vision_tower(), spec.preprocessing)
