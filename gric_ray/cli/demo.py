"""The demo audits digits 0 to 4 with planted faults, trusts what is clean, and checks other digits and photos."""

import io
import logging
import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_digits, load_sample_images

from gric_ray.api import Result, audit, run
from gric_ray.auditing.findings import KINDS
from gric_ray.engine.cluster.session import environment, session
from gric_ray.io import files
from gric_ray.settings import Settings

log = logging.getLogger(__name__)

_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_FIT, _TEST, _OTHER, _CROPS = 40, 10, 10, 10  # images a digit, and crops a photo


def _pictures() -> Iterator[tuple[str, Image.Image]]:
    digits = load_digits()
    for digit, word in enumerate(_WORDS):
        counts = {"collection": _FIT, "id_test": _TEST} if digit < 5 else {"other_digits": _OTHER}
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


def _plant(pictures: dict[str, Image.Image]) -> dict[str, str]:
    """Plant faults in the collection, and return the kind of finding that each planted file deserves."""
    own = [[name for name in pictures if name.startswith(f"collection/{word}/")] for word in _WORDS[:5]]
    faults: dict[str, tuple[str, Image.Image]] = {}
    for digit, (first, second, third, *_) in enumerate(own[:3]):
        word, source = _WORDS[digit], pictures[first]
        faults |= {
            f"{word}/photo.png": ("stray", pictures.pop(f"photos/{'flower' if digit else 'temple'}_{digit}.png")),
            f"{_WORDS[digit + 2]}/misfiled.png": ("wrong_label", pictures.pop(second)),
            f"{word}/copy.png": (
                "duplicate",
                [source, ImageOps.mirror(source), source.point(lambda v: 0.9 * v)][digit],
            ),
            f"{word}/spoiled.png": (
                "quality",
                pictures.pop(third).point(lambda v, d=digit: (255, v / 12, 240 + v / 17)[d]),
            ),
        }
    pictures |= {f"collection/{name}": picture for name, (_, picture) in faults.items()}
    return {name: kind for name, (kind, _) in faults.items()}


def write_inputs(folder: str) -> dict[str, str]:
    """Write the images, and return the planted faults. Existing files stay, so a second run encodes nothing."""
    contents, pictures = {}, dict(_pictures())
    faults = _plant(pictures)
    for name, picture in pictures.items():
        buffer = io.BytesIO()
        picture.save(buffer, "PNG")
        contents[name] = buffer.getvalue()
    rows = "".join(f"{word},handwritten digit {digit},\n" for digit, word in enumerate(_WORDS[:5]))
    contents["classes.csv"] = f"label,name,superclass\n{rows}".encode()
    for name, data in contents.items():
        if files.read_if_present(f"{folder}/{name}") != data:
            files.write(f"{folder}/{name}", data)
    return faults


def run_demo(out: str | os.PathLike[str], settings: Settings) -> Result:
    inputs = f"{files.normalise_path(out)}/inputs"
    settings = replace(settings, classes=settings.classes or f"{inputs}/classes.csv")
    with environment(settings.address), session(settings.address):
        faults = write_inputs(inputs)
        findings = audit(f"{inputs}/collection", out=out, settings=settings).findings()
        for kind in dict.fromkeys(faults.values()):
            found = findings["duplicate_group"].is_valid() if kind == "duplicate" else KINDS[kind].among(findings)
            planted = {name for name in faults if faults[name] == kind}
            count = len(planted.intersection(findings["id"].filter(found).to_pylist()))
            log.info("%s: found %s of the %s that were planted", KINDS[kind].title, count, len(planted))
        checked = {name: f"{inputs}/{name}" for name in ("other_digits", "photos")}
        return run(out, id_test=f"{inputs}/id_test", score=checked, out=out, settings=settings)
