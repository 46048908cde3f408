"""A few real pictures that need no download, for measuring a model."""

from PIL import Image
from sklearn.datasets import load_sample_images

from gric_ray.decoding.preprocessing import Preprocessing
from gric_ray.decoding.resize import resize
from gric_ray.fitting.rows import Array


def probe_images(preprocessing: Preprocessing) -> list[Array]:
    """scikit-learn's two photos: whole, a detail, and a grey blur."""
    return [
        resize(view, preprocessing)
        for photo in load_sample_images().images
        for view in (
            Image.fromarray(photo),
            Image.fromarray(photo[100:330, 200:430]),
            Image.fromarray(photo[200:260, 300:360]).convert("L").convert("RGB"),
        )
    ]
