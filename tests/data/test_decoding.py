import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageOps

from gric_ray.data.decoding import decode as decoding
from gric_ray.data.decoding import formats
from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.errors import BadImageError
from tests.support.data import encoded, picture

RECIPE = Preprocessing(shortest_edge=32, crop=(32, 32), resample=3, mean=(0, 0, 0), std=(1, 1, 1))
DECODE = Decoder(RECIPE, max_pixels=10**8, max_bytes=10**8, fast=True)
PHOTO = picture((120, 90, 160), 0, (96, 64))


def distance(a, b):
    return np.abs(DECODE(a).astype(int) - DECODE(b)).max()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_every_orientation_is_undone_once(orientation, kind, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    PHOTO.save(tmp_path / "photo", kind, exif=exif)
    with (tmp_path / "photo").open("rb") as file:
        assert distance((tmp_path / "photo").read_bytes(), encoded(ImageOps.exif_transpose(Image.open(file)))) == 0


@pytest.mark.parametrize(
    ("dtype", "white", "kind"),
    [("u2", 65535, "PNG"), (">u2", 65535, "TIFF"), ("i4", 65535, "TIFF"), ("f4", 1, "TIFF"), ("f4", 255, "TIFF")],
)
def test_deep_grey_is_scaled_and_not_clipped(dtype, white, kind):
    grey = PHOTO.convert("L")
    deep = Image.fromarray((np.asarray(grey) / 255 * white).astype(dtype))
    assert distance(encoded(deep, kind), encoded(grey)) <= 1


@pytest.mark.parametrize(
    ("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0}), ("L", {"transparency": 0})]
)
def test_transparency_is_white(mode, options):
    assert DECODE(encoded(Image.new(mode, (40, 40)), **options)).min() == 255


@pytest.mark.parametrize("size", [(1, 1), (60_000, 1), (1, 60_000), (30_000, 17), (3, 200)])
def test_slivers_need_no_huge_intermediate(size):
    data = encoded(Image.new("RGB", size, (9, 99, 199)))
    DECODE(encoded(PHOTO))
    tracemalloc.start()
    pixels = DECODE(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert pixels.shape == (32, 32, 3)
    assert (pixels == (9, 99, 199)).all()
    assert peak < 1e6


def test_limits_are_stated_and_pillows_own_is_restored():
    before, data = Image.MAX_IMAGE_PIXELS, encoded(PHOTO)
    with pytest.raises(BadImageError, match=r"too many pixels.*6000"):
        Decoder(RECIPE, max_pixels=6000, max_bytes=10**6)(data[:100])
    with pytest.raises(BadImageError, match="too many bytes"):
        Decoder(RECIPE, max_pixels=10**6, max_bytes=100)(data)
    assert before == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP"])
def test_damaged_files_give_pixels_or_a_reason(kind):
    random, data = np.random.default_rng(0), np.frombuffer(encoded(PHOTO, kind), np.uint8)
    with pytest.raises(BadImageError):
        DECODE(data[: len(data) // 2].tobytes())
    for _ in range(40):
        spoiled = data.copy()
        spoiled[random.integers(0, 200, 3)] = random.integers(0, 256, 3)
        try:
            shape = DECODE(spoiled.tobytes()).shape
        except BadImageError:
            continue
        assert shape == (32, 32, 3)


def test_heic_decodes_with_the_extra_and_names_it_without(monkeypatch):
    pytest.importorskip("pillow_heif")
    known = formats.decodable_formats()
    heic = encoded(PHOTO, "HEIF", quality=95)
    assert distance(heic, encoded(PHOTO)) < 8
    monkeypatch.setattr(decoding, "has_heif_support", lambda: False)
    monkeypatch.setattr(decoding, "decodable_formats", lambda: [name for name in known if name != "HEIF"])
    with pytest.raises(BadImageError, match="heic extra"):
        DECODE(heic)


def test_a_large_jpeg_decodes_at_reduced_size_to_nearly_the_same_pixels():
    data = encoded(PHOTO.resize((1200, 800)), "JPEG", quality=95)
    assert decoding.decode(data, side=32, max_pixels=10**8).size == (150, 100)
    assert distance(data, encoded(decoding.decode(data, side=None, max_pixels=10**8))) <= 3


@pytest.mark.parametrize("size", [(396, 264), (170, 400), (290, 291)])
def test_fast_resizing_is_within_two_grey_levels_of_exact(size):
    data = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)))
    assert np.abs(DECODE(data).astype(int) - Decoder(RECIPE, 10**8, 10**8)(data)).max() <= 2


def test_only_plain_jpegs_are_left_to_the_gpu():
    leaving, exif = Decoder(RECIPE, 10**8, 10**8, leave_jpegs=True), Image.Exif()
    exif[0x0112] = 2
    assert leaving(encoded(PHOTO, "JPEG")).ndim == 1
    for data in (encoded(PHOTO), encoded(PHOTO.convert("CMYK"), "JPEG"), encoded(PHOTO, "JPEG", exif=exif)):
        assert leaving(data).shape == (32, 32, 3)
