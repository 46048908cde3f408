"""DICOM's rescaling and compressions, and the deep JPEGs that it holds."""

import io
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from gric_ray.data.decoding import dicom_codecs
from gric_ray.data.decoding.decode import is_plain_jpeg, load
from gric_ray.data.decoding.levels import Levels
from gric_ray.data.decoding.limits import Limits
from gric_ray.errors import BadImageError
from tests.data.test_deep_images import DEEP, GREY, RGB, dicom, shown

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
DEEP_RGB = RGB.astype(np.uint16) * 16
JPEG_12 = imagecodecs.jpeg8_encode(DEEP, level=100, bitspersample=12)


def values_of(data):
    return load(data, None, Limits(10**8, 10**8), Levels())[0].values.squeeze()


def item(**fields):
    (dataset := pydicom.Dataset()).update(fields)
    return dataset


def group(slope, intercept):
    return item(PixelValueTransformationSequence=[item(RescaleSlope=slope, RescaleIntercept=intercept)])


def compressed(values, syntax, frame):
    file = pydicom.dcmread(io.BytesIO(dicom(values, "RGB" if values.ndim == 3 else "MONOCHROME2")))
    file.PixelData, file.file_meta.TransferSyntaxUID = pydicom.encaps.encapsulate([bytes(frame)]), syntax
    file["PixelData"].VR = "OB"
    file.save_as(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("stored", [DEEP, GREY], ids=["12 bits", "8 bits"])
@pytest.mark.parametrize(
    ("fields", "slope", "intercept"),
    [
        ({"RescaleSlope": 2, "RescaleIntercept": -1024}, 2, -1024),
        ({"SharedFunctionalGroupsSequence": [group(2, -1024)], "PerFrameFunctionalGroupsSequence": [item()]}, 2, -1024),
        ({"SharedFunctionalGroupsSequence": [], "PerFrameFunctionalGroupsSequence": [group(3, 5), group(9, 9)]}, 3, 5),
        ({"SharedFunctionalGroupsSequence": [item()], "RescaleSlope": 2, "RescaleIntercept": 7}, 2, 7),
        ({"SharedFunctionalGroupsSequence": [group(None, -1024)]}, 1, -1024),
        ({"RescaleSlope": None, "RescaleIntercept": None}, 1, 0),
        ({"RescaleSlope": 2, "RescaleIntercept": None}, 2, 0),
        ({"RescaleIntercept": -1024}, 1, -1024),
    ],
)
def test_the_first_frame_is_rescaled_wherever_the_file_says_how(stored, fields, slope, intercept):
    data = dicom(np.stack([stored, 0 * stored]), **fields)
    np.testing.assert_array_equal(values_of(data), stored.astype(int) * slope + intercept)


def test_a_modality_lookup_table_applies_to_8_bits_too():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [256, 0, 16])
    table.add_new("LUTData", "US", list(range(0, 768, 3)))
    np.testing.assert_array_equal(values_of(dicom(GREY, ModalityLUTSequence=[table])), GREY.astype(int) * 3)


COMPRESSED = {
    "12-bit JPEG": (DEEP, uid.JPEGExtended12Bit, JPEG_12),
    "lossless JPEG": (DEEP, uid.JPEGLosslessSV1, imagecodecs.jpeg8_encode(DEEP, lossless=True, bitspersample=12)),
    "JPEG-LS": (DEEP, uid.JPEGLSLossless, imagecodecs.jpegls_encode(DEEP)),
    "HTJ2K": (DEEP, uid.HTJ2KLossless, imagecodecs.htj2k_encode(DEEP, reversible=True)),
    "deep colour JPEG 2000": (DEEP_RGB, uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode(DEEP_RGB, codecformat="j2k")),
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_the_advised_codec_reads_each_compression(name, monkeypatch):
    values, syntax, _ = COMPRESSED[name]
    data, decoder = compressed(*COMPRESSED[name]), pydicom.pixels.get_decoder(syntax)
    assert np.abs(values_of(data).astype(int) - values).max() <= 2 * (name == "12-bit JPEG")
    decoder.remove_plugin(dicom_codecs.PLUGIN)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(BadImageError, match="this DICOM needs the codecs extra"):
        values_of(data)


@pytest.mark.parametrize("name", COMPRESSED)
def test_a_frame_that_is_cut_or_larger_than_its_header_is_damaged(name):
    values, syntax, frame = COMPRESSED[name]
    for data in (compressed(values, syntax, frame[: len(frame) // 2]), compressed(values[:8], syntax, frame)):
        with pytest.raises(BadImageError, match="damaged image"):
            values_of(data)


@pytest.mark.parametrize(
    ("name", "same"),
    [("MR_small_jpeg_ls_lossless", "MR_small"), ("SC_rgb_jpeg_gdcm", "SC_rgb_rle")],
)
def test_files_of_other_encoders_equal_their_originals(name, same):
    np.testing.assert_array_equal(*(values_of((SAMPLES / f"{n}.dcm").read_bytes()) for n in (name, same)))


def test_a_video_is_unsupported_and_not_damaged():
    with pytest.raises(BadImageError, match="unsupported DICOM compression: MPEG2"):
        values_of(compressed(GREY, uid.MPEG2MPML, b"video"))


def test_a_12_bit_jpeg_file_is_read_upright_and_never_left_to_the_gpu(monkeypatch):
    (exif := Image.Exif())[274] = 3
    turned = b"\xff\xd8\xff\xe1" + (len(exif.tobytes()) + 2).to_bytes(2) + exif.tobytes() + JPEG_12[2:]
    assert np.abs(shown(turned)[::-1, ::-1] - GREY[:, :, None]).max() <= 2
    assert np.abs(shown(imagecodecs.jpeg8_encode(DEEP_RGB, 100, subsampling="444", bitspersample=12)) - RGB).max() <= 2
    assert not is_plain_jpeg(JPEG_12, max_pixels=10**6)
    with pytest.raises(BadImageError, match="truncated"):
        shown(JPEG_12[:-200])
    with pytest.raises(BadImageError, match="too many pixels"):
        shown(JPEG_12, max_pixels=100)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(BadImageError, match="12-bit JPEG needs the codecs extra"):
        shown(JPEG_12)


def test_a_large_deflated_file_may_end_with_padding():
    data = dicom(DEEP, syntax=uid.DeflatedExplicitVRLittleEndian, EncapsulatedDocument=bytes(65 << 20))
    np.testing.assert_array_equal(values_of(data + b"\0\0"), DEEP)
