"""Which image of a TIFF or camera raw file is read, and how its colours become RGB."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from gric_ray.data.decoding.decode import decode
from gric_ray.data.decoding.levels import Levels
from gric_ray.errors import BadImageError
from tests.data.test_deep_images import DEEP, GREY, RGB, shown
from tests.support.data import encoded, tiff

THUMBNAIL, PREVIEW = RGB[::4, ::4], RGB.repeat(10, 0).repeat(10, 1)
REDUCED, UPSIDE_DOWN = {"subfiletype": 1}, (274, "H", 1, 3)
SENSOR = np.zeros((600, 800), np.uint16), {"photometric": "cfa"}


def pages(*images, **options):
    with tifffile.TiffWriter(buffer := io.BytesIO(), **options) as writer:
        for values, tags in images:
            writer.write(values, metadata=None, **tags)
    return buffer.getvalue()


MAIN_IMAGES = {
    "next page": pages((THUMBNAIL, REDUCED), (RGB, {})),
    "not marked": pages((THUMBNAIL, {}), (RGB, {})),
    "after two, big-endian": pages((THUMBNAIL, REDUCED), (RGB[::2, ::2], REDUCED), (RGB, {}), byteorder=">"),
    "SubIFD of a BigTIFF": pages((THUMBNAIL, REDUCED | {"subifds": 1}), (RGB, {"compression": "zstd"}), bigtiff=True),
    "turned": pages((THUMBNAIL, REDUCED | {"subifds": 1, "extratags": [UPSIDE_DOWN]}), (RGB[::-1, ::-1], {})),
    "turned once": pages(
        (THUMBNAIL, REDUCED | {"subifds": 1, "extratags": [UPSIDE_DOWN]}),
        (RGB[::-1, ::-1], {"extratags": [UPSIDE_DOWN]}),
    ),
    "pyramid": pages((RGB, {"subifds": 1}), (THUMBNAIL, REDUCED)),
    "only reduced": pages((RGB, REDUCED)),
    "before a page of another shape": pages((RGB, {}), (PREVIEW[:, :200], {})),
}


@pytest.mark.parametrize("levels", [Levels(), None])
@pytest.mark.parametrize("name", MAIN_IMAGES)
def test_the_main_image_is_read_and_not_its_thumbnail(name, levels):
    image = decode(MAIN_IMAGES[name], side=None, max_pixels=10**6, levels=levels)
    np.testing.assert_array_equal(image, RGB)
    assert image.info["size"] == (64, 48)


def test_a_deep_main_image_keeps_its_depth_and_its_limits():
    data = pages((THUMBNAIL, REDUCED), (DEEP, {}))
    assert np.abs(shown(data) - GREY[:, :, None]).max() <= 2
    with pytest.raises(BadImageError, match="too many pixels"):
        shown(data, max_pixels=1000)


def test_a_raw_file_gives_its_large_preview_upright_or_else_an_error():
    first = THUMBNAIL, REDUCED | {"subifds": 2, "extratags": [UPSIDE_DOWN]}
    np.testing.assert_array_equal(shown(pages(first, SENSOR, (PREVIEW[::-1, ::-1], REDUCED))), PREVIEW)
    with pytest.raises(BadImageError, match="camera raw file has no large preview"):
        shown(pages(first, SENSOR, (RGB, REDUCED)))


def test_a_raw_files_preview_may_be_a_whole_jpeg_file():
    def raw(start):
        pointers = [(65000, "I", 1, start), (65001, "I", 1, len(jpeg))]  # tifffile will not write tags 513 and 514
        data = pages((THUMBNAIL, REDUCED | {"subifds": 1, "extratags": pointers}), SENSOR)
        return data.replace(b"\xe8\xfd\4\0", b"\1\2\4\0").replace(b"\xe9\xfd\4\0", b"\2\2\4\0")

    jpeg = encoded(Image.fromarray(PREVIEW), "JPEG")
    np.testing.assert_array_equal(shown(raw(len(raw(0))) + jpeg), shown(jpeg))


BLACK = 255 - RGB.max(axis=2, keepdims=True)
CMYK = np.dstack([np.rint(255 - RGB * 255.0 / np.maximum(255 - BLACK, 1)), BLACK]).astype(np.uint8)
YCBCR = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
LAB = np.frombuffer(Image.fromarray(RGB).convert("LAB").tobytes(), np.uint8).reshape(RGB.shape)
COLOURS = {
    "8-bit CMYK": tiff(CMYK, photometric="separated"),
    "16-bit CMYK": tiff(CMYK * np.uint16(257), photometric="separated"),
    "CMYK in planes": tiff(np.moveaxis(CMYK, 2, 0) * np.uint16(257), photometric="separated", planarconfig="separate"),
    "CMYK in floats": tiff(CMYK / np.float32(255), photometric="separated"),
    "CMYK, zstd": tiff(CMYK, photometric="separated", compression="zstd"),
    "YCbCr": tiff(YCBCR, photometric="ycbcr", subsampling=(1, 1)),
    "YCbCr, zstd": tiff(YCBCR, photometric="ycbcr", subsampling=(1, 1), compression="zstd"),
    "YCbCr, 12-bit JPEG": tiff(
        RGB * np.uint16(16), compression="jpeg", compressionargs={"level": 100}, subsampling=(1, 1), bitspersample=12
    ),
    "8-bit Lab": tiff(LAB, photometric="cielab"),
    "16-bit Lab": tiff(LAB * np.uint16(256), photometric="cielab"),
}


@pytest.mark.parametrize("name", COLOURS)
def test_other_colour_spaces_show_as_the_picture(name):
    assert np.abs(shown(COLOURS[name]) - RGB).max() <= (6 if "Lab" in name else 3)  # what 8 bits round away


def test_transparent_cmyk_is_white():
    alpha = np.where(GREY > 100, 255, 0).astype(np.uint8)
    data = tiff(np.dstack([CMYK, alpha]), photometric="separated", planarconfig="contig", extrasamples=["unassalpha"])
    assert np.abs(shown(data) - np.where(alpha[:, :, None], RGB, 255)).max() <= 2
