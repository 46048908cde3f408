"""The supported kinds of checkpoint. To add one, write a `Family` in this folder and list it in `FAMILIES`."""

from pathlib import Path

import transformers

from gric_ray.errors import InputError
from gric_ray.models.families.base import Family
from gric_ray.models.families.classifier import Classifier
from gric_ray.models.families.image_text import ImageText
from gric_ray.models.families.open_clip import OpenClip
from gric_ray.models.families.vision_only import VisionOnly

FAMILIES: tuple[type[Family], ...] = (OpenClip, Classifier, ImageText, VisionOnly)


def family_of(folder: Path) -> Family:
    """Return the first family that can load the checkpoint in a folder."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for family in FAMILIES:
        if family.can_load(folder):
            return family(folder)
    raise InputError(f"{folder} is not a CLIP, SigLIP, open_clip, image-encoder or image-classification checkpoint")
