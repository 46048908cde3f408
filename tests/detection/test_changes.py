import functools

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter

from gric_ray.data.decoding.alteration import altered
from gric_ray.data.decoding.file_measures import measure_file
from gric_ray.data.decoding.levels import Levels
from gric_ray.detection.verdicts.changes import Change, FileSample, describe
from tests.support import data


def measured(contents):
    return measure_file(contents, 10**8, Levels())


@functools.cache
def photo(seed):
    return data.scene(seed, np.random.default_rng(seed).normal((150, 120, 90), 8), size=(256, 192))


def files(seeds, alter=lambda image: image, kind="JPEG", quality=90):
    return [measured(data.encoded(alter(photo(seed)), kind, quality=quality, compress_level=0)) for seed in seeds]


@functools.cache
def trusted():
    return FileSample.of(files(range(40)))


def changes(found):
    return FileSample.of(found).changes_since(trusted())


def shrunk(image):
    return image.resize((192, 144))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, ""),
        ({"alter": shrunk, "quality": 60}, "smaller (192 px, was 256) and more compressed (JPEG quality 60, was 90)."),
        ({"kind": "PNG"}, "in another format (PNG, was JPEG)."),
        ({"alter": lambda image: ImageEnhance.Brightness(image).enhance(0.7)}, "darker (mean brightness"),
        ({"alter": lambda image: image.filter(ImageFilter.GaussianBlur(2))}, "blurrier (sharpness"),
        ({"alter": lambda image: image.convert("L")}, "different in colour (saturation 0.0, was 0.4"),
        ({"alter": lambda image: image.convert("RGB", (0.85, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0.85, 0))}, "different in"),
    ],
)
def test_each_change_is_named_and_nothing_else(options, words):
    text = describe(changes(files(range(100, 120), **options)))
    assert text.removeprefix("These files are ").startswith(words)
    assert text.count("(") == max(words.count("("), bool(words))


def test_a_change_in_some_files_comes_with_their_share():
    found = changes(files(range(100, 118)) + files(range(118, 130), shrunk))
    assert found == (Change("size", 256, 192, 0.4),)
    assert describe(found) == "About 40% of these files are smaller (192 px, was 256)."
    assert changes(files(range(100, 127)) + files(range(127, 130), shrunk)) == ()


def test_a_few_files_of_mixed_sizes_are_no_evidence():
    random, (one,) = np.random.default_rng(0), files([0])
    every = [one._replace(size=size, brightness=level) for size, level in random.lognormal(5, 0.5, (2000, 2))]
    days = (FileSample.of(every[at : at + 6]) for at in range(200, 2000, 18))
    assert sum(bool(day.changes_since(FileSample.of(every[:200]))) for day in days) <= 1


@pytest.mark.parametrize("quality", [5, 50, 75, 100])
def test_the_jpeg_quality_is_read_from_the_file(quality):
    assert files([0], quality=quality)[0].quality == quality


@pytest.mark.parametrize("size", [(1, 1), (70_000, 1), (900, 600)])
def test_an_image_of_any_shape_can_be_altered_and_measured(size):
    image = Image.new("RGB", size)
    assert np.isfinite(measured(data.encoded(image))[3:]).all()
    sizes = {altered(image, 100, seed).size for seed in range(6)}
    assert all(1 <= min(copy) <= 200 or copy == size for copy in sizes)
