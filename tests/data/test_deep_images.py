import io
import resource
import struct
import zipfile
from dataclasses import replace

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from gric_ray import InputError
from gric_ray.data.decoding.decode import decode
from gric_ray.data.decoding.levels import Levels, NoWindowError, merge_levels
from gric_ray.data.sources.base import to_items
from gric_ray.data.sources.walk import stat_file
from gric_ray.data.sources.zips import Zips
from gric_ray.errors import BadImageError
from tests.support.data import encoded, scene, tiff

RGB = np.asarray(scene(0, (150, 110, 90), (64, 48))).copy()
RGB[0, :8], RGB[1, :8] = 0, 255
GREY = np.asarray(Image.fromarray(RGB).convert("L"))
DEEP = GREY.astype(np.uint16) * 16


def dicom(pixels, photometric="MONOCHROME2", syntax=pydicom.uid.ExplicitVRLittleEndian, **fields):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(pixels, photometric, min(12, 8 * pixels.itemsize))
    file.update(fields)
    if syntax == pydicom.uid.RLELossless:
        file.compress(syntax)
    file.file_meta.TransferSyntaxUID = syntax
    file.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def npy(values):
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def holed(values, mark):
    return np.where(GREY == 0, mark, values).astype(values.dtype)


def shown(data, levels=None, **limits):
    """With the window of this image alone, unless `levels` has one."""
    levels = levels or Levels()
    try:
        return np.asarray(decode(data, side=None, **{"max_pixels": 10**8} | limits, levels=levels), int)
    except NoWindowError as met:
        return shown(data, levels.with_window(met.args[1], [met.args[2]]))


GREY_CASES = {
    "12-bit PNG": encoded(Image.fromarray(DEEP)),
    "12-bit PGM": encoded(Image.fromarray(DEEP), "PPM"),
    "packed 12 bits": tiff(DEEP, bitspersample=12),
    "LZW, big-endian, tiled": tiff(DEEP, compression="lzw", byteorder=">", tile=(16, 16)),
    "white is zero": tiff(65535 - DEEP, photometric="miniswhite"),
    "half floats": tiff((GREY / 255).astype(np.float16)),
    "doubles far from zero": tiff(GREY / 1000 + 1e9),
    "uint32, BigTIFF": tiff(GREY.astype(np.uint32) << 20, bigtiff=True),
    "int8": tiff((GREY.astype(int) - 128).astype(np.int8)),
    "turned by its tag": tiff(DEEP[::-1, ::-1], extratags=[(274, "H", 1, 3)]),
    "a stack": tiff(np.stack([DEEP, 0 * DEEP]), photometric="minisblack"),
    "DICOM, rescaled": dicom(DEEP, RescaleSlope=2, RescaleIntercept=-1024),
    "DICOM, MONOCHROME1": dicom(4095 - DEEP, "MONOCHROME1"),
    "DICOM, 8 bits": dicom(GREY),
    "DICOM, deflated": dicom(DEEP, syntax=pydicom.uid.DeflatedExplicitVRLittleEndian),
    "DICOM, RLE, two frames": dicom(np.stack([DEEP, 0 * DEEP]), syntax=pydicom.uid.RLELossless),
    "NumPy": npy(DEEP),
}
COLOUR_CASES = {
    "12-bit PNG": imagecodecs.png_encode(RGB.astype(np.uint16) * 16),
    "floats": tiff(RGB.astype(np.float32) / 255, photometric="rgb"),
    "13 bands": tiff(
        np.dstack([RGB, *[GREY] * 10]).astype(np.uint16) * 40, photometric="minisblack", planarconfig="contig"
    ),
    "four planes": tiff(np.stack([*np.moveaxis(RGB, 2, 0), GREY]), photometric="minisblack", planarconfig="separate"),
    "RGB and infrared": tiff(np.dstack([RGB, GREY]), photometric="rgb", extrasamples=["unspecified"]),
    "channels as pages": tiff(np.moveaxis(RGB, 2, 0).astype(np.uint16), imagej=True, metadata={"axes": "CYX"}),
    "zstd": tiff(RGB, compression="zstd"),
    "DICOM": dicom(RGB, "RGB"),
    "NumPy, bands first": npy(np.moveaxis(RGB, 2, 0) / 255),
}


@pytest.mark.parametrize("name", GREY_CASES)
def test_deep_grey_values_show_as_the_picture(name):
    assert np.abs(shown(GREY_CASES[name]) - GREY[:, :, None]).max() <= 2


@pytest.mark.parametrize("name", COLOUR_CASES)
def test_deep_colours_and_bands_show_as_the_picture(name):
    assert np.abs(shown(COLOUR_CASES[name]) - RGB).max() <= 2


def test_bands_can_be_chosen():
    assert np.abs(shown(COLOUR_CASES["13 bands"], Levels(bands=(3, 2, 1))) - RGB[:, :, ::-1]).max() <= 2
    assert np.abs(shown(COLOUR_CASES["four planes"], Levels(bands=(4,))) - GREY[:, :, None]).max() == 0
    with pytest.raises(BadImageError, match="it has 4, and --bands asks for 5"):
        shown(COLOUR_CASES["four planes"], Levels(bands=(5,)))


@pytest.mark.parametrize(
    "data",
    [
        tiff(holed(GREY.astype(np.float32) + 280, np.nan)),
        tiff(holed(GREY.astype(np.float32) + 280, -3.4e38)),
        tiff(holed(GREY.astype(np.int16) + 280, -9999)),
        tiff(holed(GREY.astype(np.uint16) + 280, 65535), extratags=[(42113, "s", 0, "65535")]),
    ],
    ids=["NaN", "least float", "-9999", "GDAL"],
)
def test_no_data_does_not_move_the_window(data):
    with pytest.raises(NoWindowError) as met:
        decode(data, side=None, max_pixels=10**6, levels=Levels())
    assert met.value.args[2] == pytest.approx(np.quantile(GREY[GREY > 0] + 280.0, [0.001, 0.999]))
    assert shown(data)[0, :8].min() > 0  # a thin gap is filled


def test_a_wide_area_with_no_data_is_black():
    values = GREY.astype(np.float32)
    values[:20] = np.nan
    assert shown(tiff(values))[:17].max() == 0


def test_a_few_wild_images_do_not_move_the_window_and_two_windows_never_meet():
    levels = Levels().with_window("uint16", [(100, 4000)] * 10 + [(0, 3), (5, 65535)])
    assert levels.spans["uint16"] == (0, 4095)
    assert merge_levels(levels, Levels(), "") == levels
    assert merge_levels(None, Levels(), "") is None
    for other in (None, Levels(given=(0, 1023)), replace(levels, windows=(("uint16", 0, 1),))):
        with pytest.raises(InputError, match="map"):
            merge_levels(levels, other, "")


def test_without_levels_deep_images_mean_what_they_did():
    old = np.asarray(decode(GREY_CASES["12-bit PNG"], side=None, max_pixels=10**6))
    assert np.abs(old[:, :, 0] - DEEP / 257).max() <= 0.5


@pytest.mark.parametrize("progressive", [False, True])
def test_a_whole_jpeg_needs_no_end_mark_and_a_cut_one_is_still_damaged(progressive):
    jpeg = encoded(scene(1), "JPEG", quality=95, progressive=progressive)
    for trailer in (b"", b"camera trailer" * 9):
        np.testing.assert_array_equal(shown(jpeg[:-2] + trailer), shown(jpeg))
    for end in (len(jpeg) // 2, len(jpeg) - 200, *[jpeg.rindex(b"\xff\xda")] * progressive):
        with pytest.raises(BadImageError, match="damaged"):
            shown(jpeg[:end])


def test_a_png_may_have_much_metadata():
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    np.testing.assert_array_equal(shown(encoded(Image.fromarray(RGB), pnginfo=info, icc_profile=bytes(3_000_000))), RGB)


def forged_tiff(values, **tags):
    buffer = io.BytesIO(tiff(values, compression="zlib", tile=(16, 16), photometric="minisblack", metadata=None))
    with tifffile.TiffFile(buffer) as file:
        for name, value in tags.items():
            file.pages.first.tags[name].overwrite(value, dtype="I")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "limits", "message"),
    [
        (forged_tiff(DEEP, ImageWidth=60_000, ImageLength=60_000), {}, "too many pixels"),
        (
            forged_tiff(GREY.astype(float), ImageWidth=20_000, ImageLength=20_000),
            {"max_pixels": 5 * 10**8},
            "too many bytes",
        ),
        (forged_tiff(DEEP, TileWidth=60_000, TileLength=60_000), {}, "too many bytes"),
        (dicom(DEEP, Rows=60_000, Columns=60_000), {}, "too many pixels"),
        (
            dicom(np.zeros((2000, 2000), np.uint16), syntax=pydicom.uid.DeflatedExplicitVRLittleEndian),
            {"max_bytes": 10**6},
            "too many bytes",
        ),
        (npy(DEEP).replace(b"(48, 64), }      ", b"(48000, 64000), }"), {}, "too many bytes"),
        (npy(np.array([[{}] * 9] * 9)), {}, "allow_pickle=False"),
    ],
    ids=range(7),
)
def test_what_would_unpack_past_the_limits_is_refused_by_its_header(data, limits, message):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(BadImageError, match=message):
        shown(data, **limits)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000


def test_a_zip_member_unpacks_to_no_more_than_it_declares(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("bomb.png", bytes(50_000_000))
        archive.writestr("other.png", bytes(1000), zipfile.ZIP_BZIP2)
    forged = (tmp_path / "x.zip").read_bytes().replace(struct.pack("<I", 50_000_000), struct.pack("<I", 100))
    (tmp_path / "x.zip").write_bytes(forged)
    bomb, other = to_items(next(Zips().indexes(stat_file(str(tmp_path / "x.zip"), "x.zip"))).items)
    assert (bomb.size, other.problem) == (100, "the zip member is neither stored nor deflated")
    assert "damaged zip: Bad CRC" in str(next(Zips().read([bomb])))
