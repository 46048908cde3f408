"""Kinds of checkpoint. A new one is a `Family` in this folder and a line in `FAMILIES`."""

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
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for family in FAMILIES:
        if family.reads(folder):
            return family(folder)
    raise InputError(f"{folder} is not a CLIP, SigLIP, open_clip, image-encoder or image-classification checkpoint")
