"""The demo: digits 0 to 4 are trusted; digits 5 to 9 and crops of two photos are checked."""

import io
import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

from gric_ray import files
from gric_ray.api import Result, run
from gric_ray.pipeline.session import environment
from gric_ray.settings import Settings

_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_FIT, _TEST, _OTHER, _CROPS = 40, 10, 10, 10  # images a digit, and crops a photo


def _pictures() -> Iterator[tuple[str, Image.Image]]:
    digits = load_digits()
    for digit, word in enumerate(_WORDS):
        counts = {"id": _FIT, "id_test": _TEST} if digit < 5 else {"other_digits": _OTHER}
        names = [name for name, count in counts.items() for _ in range(count)]
        rows = np.random.default_rng(digit).permutation(np.flatnonzero(digits.target == digit))
        for name, row in zip(names, rows, strict=False):
            ink = digits.images[row] / 16
            yield f"{name}/{word}/{row:04}.png", Image.fromarray((255 * (1 - ink)).astype(np.uint8))
    random = np.random.default_rng(0)
    for name, photo in zip(("temple", "flower"), load_sample_images().images, strict=True):
        for number in range(_CROPS):
            top, left = random.integers(0, np.subtract(photo.shape[:2], 224))
            yield f"photos/{name}_{number}.png", Image.fromarray(photo[top : top + 224, left : left + 224])


def write_inputs(folder: str) -> None:
    """Files that are there already stay untouched, so a second run has nothing to encode."""
    contents = {}
    for name, picture in _pictures():
        buffer = io.BytesIO()
        picture.save(buffer, "PNG")
        contents[name] = buffer.getvalue()
    rows = "".join(f"{word},handwritten digit {digit},\n" for digit, word in enumerate(_WORDS[:5]))
    contents["classes.csv"] = f"label,name,superclass\n{rows}".encode()
    for name, data in contents.items():
        if files.read_if_present(f"{folder}/{name}") != data:
            files.write(f"{folder}/{name}", data)


def run_demo(out: str | os.PathLike[str], settings: Settings) -> Result:
    inputs = f"{files.locate(out)}/inputs"
    with environment(settings.address):
        write_inputs(inputs)
    return run(
        f"{inputs}/id",
        id_test=f"{inputs}/id_test",
        score={name: f"{inputs}/{name}" for name in ("other_digits", "photos")},
        out=out,
        settings=replace(settings, classes=settings.classes or f"{inputs}/classes.csv"),
    )
