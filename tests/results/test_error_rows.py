"""Error rows are retried when a new release or codec may decode their files. Embeddings are left as they are."""

import hashlib
import sys
import types
from importlib.machinery import ModuleSpec

import pytest

from gric_ray import embed
from gric_ray.data.decoding import dicom
from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.decoding.levels import Levels
from gric_ray.errors import BadImageError
from tests.data import test_deep_images
from tests.support import data


@pytest.mark.parametrize("levels", [None, Levels()])
@pytest.mark.parametrize("name", ["imagecodecs", "pillow_heif", "gdcm", "libjpeg", "openjpeg", "jpeg_ls"])
def test_installing_a_codec_changes_the_signature_of_error_rows(monkeypatch, name, levels):
    decoder = Decoder(None, 100, 100, levels=levels)
    monkeypatch.setitem(sys.modules, name, None)
    without = decoder.signature
    monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__spec__=ModuleSpec(name, None)))
    assert decoder.signature != without


def released_signature(decoder):
    settings = repr((decoder.max_pixels, decoder.max_bytes, True, True, decoder.levels.bands)).encode()
    return int.from_bytes(hashlib.blake2b(settings, digest_size=8).digest(), signed=True)


def test_only_the_error_rows_of_an_earlier_release_are_tried_again(in_process, settings, tmp_path, monkeypatch):
    def refuse(_):
        raise BadImageError("damaged image")

    def counts():
        record = embed({"x": source}, out=tmp_path / "out", settings=settings).run["sets"]["x"]
        return record["encoded"], record["failed"]

    scan = test_deep_images.dicom(test_deep_images.GREY, RescaleSlope=None, RescaleIntercept=None)
    source = data.write_folder(tmp_path / "in", data.strays(3) | {"scan.dcm": scan})
    with monkeypatch.context() as earlier:
        earlier.setattr(Decoder, "signature", property(released_signature))
        earlier.setattr(dicom, "_rescale", refuse)
        assert counts() == (4, 1)
    assert counts() == (1, 0)
