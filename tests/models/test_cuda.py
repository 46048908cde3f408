"""Checks on a real NVIDIA GPU that every runtime agrees with the CPU. They are skipped where there is none."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.rows import l2_normalise
from gric_ray.detection.methods.odin import Odin
from gric_ray.errors import InputError
from gric_ray.models.encoder import Encoder
from gric_ray.models.model import describe
from gric_ray.models.odin_runtime import OdinRuntime
from gric_ray.models.patch_runtime import PatchEncoder
from gric_ray.models.text import encode_texts
from tests.support import models
from tests.support.data import encoded, scene

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

TOLERANCE = {"fp32": 1e-5, "fp16": 5e-3, "bf16": 4e-2}


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    torch.backends.cudnn.allow_tf32 = True
    torch.compiler.reset()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def inputs(spec, count=11, *, leave_jpegs=False):
    decoder = Decoder(spec.preprocessing, 10**8, 10**8, leave_jpegs)
    scenes = (scene(n, (23 * n % 256, 120, 71 * n % 256), (160 + 30 * (n % 3), 120)) for n in range(count))
    return [decoder(encoded(image, "JPEG", subsampling=0)) for image in scenes]


def on_gpu(spec, precision="fp32", **options):
    return Encoder(spec=replace(spec, precision=precision), on_gpu=True, **options)


def error(found, expected):
    """Return the largest relative error of a row."""
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


@pytest.mark.parametrize("kind", ["clip", "siglip", "resnet", "vit", "dinov2", "naflex"])
def test_every_family_agrees_with_the_cpu_in_every_precision(tmp_path, kind):
    spec = describe(getattr(models, kind)(tmp_path)).spec
    images = inputs(spec)
    expected = Encoder(spec=spec).start_torch()(images)
    for precision, tolerance in TOLERANCE.items():
        assert error(on_gpu(spec, precision, batch_size=4).start()(images), expected) < tolerance, precision


@pytest.mark.parametrize("kind", ["clip", "resnet", "naflex"])
def test_a_compiled_model_takes_partial_batches(tmp_path, kind, warned):
    spec = describe(getattr(models, kind)(tmp_path)).spec
    images, runtime = inputs(spec), on_gpu(spec, "fp16", batch_size=8, compile=True).start()
    expected = Encoder(spec=spec).start_torch()(images)
    for count in (3, 11):
        assert error(runtime(images[:count]), expected[:count]) < TOLERANCE["fp16"]
    assert not warned


@pytest.mark.parametrize("leave_jpegs", [False, True], ids=["pixels", "jpegs"])
@pytest.mark.parametrize("late", ["model", "copy"])
def test_no_batch_is_overwritten_when_one_stream_falls_behind(clip, monkeypatch, late, leave_jpegs):
    if leave_jpegs:
        pytest.importorskip("torchvision")
    spec = describe(clip).spec
    images, runtime = inputs(spec, 40, leave_jpegs=leave_jpegs), on_gpu(spec, batch_size=4).start_torch()
    images[::3] = inputs(spec, 40)[::3]
    expected = np.concatenate([runtime(images[start : start + 4]) for start in range(0, 40, 4)])
    step = getattr(runtime, name := {"model": "_forward", "copy": "_on_device"}[late])
    monkeypatch.setattr(runtime, name, lambda *arguments: torch.cuda._sleep(20_000_000) or step(*arguments))
    for _ in range(3):
        np.testing.assert_array_equal(runtime(images), expected)


def test_batches_shrink_until_they_fit_in_memory(clip, warned):
    spec = describe(clip).spec
    images, runtime = inputs(spec, 8) * 2048, on_gpu(spec, batch_size=16384).start()
    expected = np.tile(runtime(images[:8]), (2048, 1))
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (200 << 20)) / total)
    assert error(runtime(images), expected) < TOLERANCE["fp32"]
    assert "continues with batches of 8192" in warned[0]


def test_a_model_that_does_not_fit_in_memory_says_so(tmp_path):
    from benchmarks.inputs import random_siglip

    spec = describe(random_siglip(tmp_path, near_free=False)).spec
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (50 << 20)) / total)
    with pytest.raises(InputError, match="too little memory"):
        on_gpu(spec).start()


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_texts_agree_with_the_cpu(tmp_path, kind):
    spec, texts = describe(getattr(models, kind)(tmp_path)).spec, [f"a {'b' * n} cat" for n in range(40)]
    assert error(encode_texts(spec, texts, 1, on_gpu=True), encode_texts(spec, texts, 1)) < TOLERANCE["fp32"]


@pytest.mark.parametrize("kind", ["siglip", "resnet"])
def test_patch_features_agree_with_the_cpu(tmp_path, kind):
    spec = describe(getattr(models, kind)(tmp_path)).spec
    images = inputs(spec, 32)
    assert error(PatchEncoder(on_gpu(spec))(images), PatchEncoder(Encoder(spec=spec))(images)) < TOLERANCE["fp32"]


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_odin_agrees_with_the_cpu(tmp_path, kind):
    model = describe(getattr(models, kind)(tmp_path))
    images, odin = inputs(model.spec, 16), Odin(model.head, temperature=1.0)
    found, expected = (OdinRuntime.start(e, odin)(images) for e in (on_gpu(model.spec), Encoder(spec=model.spec)))
    assert error(found, expected) < TOLERANCE["fp32"]


def test_jpegs_of_mixed_sizes_keep_their_order(clip):
    pytest.importorskip("torchvision")
    spec = describe(clip).spec
    runtime = on_gpu(spec).start()
    found, expected = (l2_normalise(runtime(inputs(spec, leave_jpegs=leave))) for leave in (True, False))
    assert (found @ expected.T).argmax(axis=1).tolist() == list(range(11))
