import errno
import json
import os
import shutil
import sys
import types
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from gric_ray import InputError, StorageError
from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.decoding.gpu import decode_jpegs
from gric_ray.data.decoding.resize import resize
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import l2_normalise
from gric_ray.detection.fitting.mask import Mask
from gric_ray.detection.methods.masked import Masked
from gric_ray.detection.methods.odin import Odin
from gric_ray.models.backends.onnx_quantisation import round_weights
from gric_ray.models.backends.torch_runtime import TorchRuntime
from gric_ray.models.backends.tower import Tower, load_tower
from gric_ray.models.devices import usable_gpu
from gric_ray.models.encoder import Encoder
from gric_ray.models.model import describe
from gric_ray.models.odin_runtime import OdinRuntime
from gric_ray.models.patch_runtime import PatchEncoder
from gric_ray.models.text import encode_texts, text_embeddings
from tests.support import models
from tests.support.data import encoded, picture

PICTURES = [
    picture((60 * n, 120, 90), n, size) for n, size in enumerate([(48, 40), (33, 90), (32, 32), (201, 77), (9, 20)])
]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def folders(clip, tmp_path_factory):
    return {"clip": clip} | {
        name: getattr(models, name)(tmp_path_factory.mktemp(name)) for name in ("siglip", "resnet", "vit")
    }


def pixels(spec):
    return [Decoder(spec.preprocessing, 10**8, 10**8)(encoded(image)) for image in PICTURES]


def processed(folder):
    return AutoImageProcessor.from_pretrained(folder, backend="pil")(PICTURES, return_tensors="pt")["pixel_values"]


def least_cosine(a, b):
    return (l2_normalise(a) * l2_normalise(b)).sum(axis=1).min()


@pytest.mark.parametrize("on_gpu", [False, True], ids=["plain", "torch"])
@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_an_image_text_model_matches_transformers(folders, name, on_gpu):
    spec = describe(folders[name]).spec
    runtime = Encoder(spec=spec, on_gpu=on_gpu, batch_size=2).start()
    expected = hf.AutoModel.from_pretrained(spec.model).get_image_features(processed(spec.model)).pooler_output
    assert isinstance(runtime, TorchRuntime) == on_gpu
    np.testing.assert_allclose(runtime(pixels(spec)), expected.detach(), atol=0.01)
    assert least_cosine(runtime(pixels(spec)), expected.detach().numpy()) > 0.99999


@pytest.mark.parametrize(("name", "padding"), [("clip", {}), ("siglip", {"padding": "max_length", "max_length": 64})])
def test_text_matches_transformers_one_prompt_at_a_time(folders, name, padding):
    texts, tokenizer = ["a cat", "a photo of a much longer name"], hf.AutoTokenizer.from_pretrained(folders[name])
    model = hf.AutoModel.from_pretrained(folders[name])
    expected = [
        model.get_text_features(tokenizer(t, return_tensors="pt", **padding).input_ids).pooler_output for t in texts
    ]
    np.testing.assert_allclose(
        encode_texts(describe(folders[name]).spec, texts, 1), torch.cat(expected).detach(), atol=1e-5
    )


@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_a_classifiers_features_and_head_give_its_logits(folders, name):
    description = describe(folders[name])
    logits = description.head.logits(Encoder(spec=description.spec).start()(pixels(description.spec)))
    expected = hf.AutoModelForImageClassification.from_pretrained(folders[name])(processed(folders[name])).logits
    np.testing.assert_allclose(logits, expected.detach(), atol=2e-3)
    assert not description.spec.has_text


@pytest.mark.parametrize("masked", [(), (1, 5, 6)])
def test_odin_equals_a_direct_computation(folders, masked):
    description, model = (
        describe(folders["vit"]),
        hf.AutoModelForImageClassification.from_pretrained(folders["vit"]).double(),
    )
    model.classifier.weight.data[:, masked] = 0
    images = pixels(description.spec)
    x = (torch.tensor(np.stack(images)).permute(0, 3, 1, 2).double() / 127.5 - 1).requires_grad_()
    logits = model(x).logits / 1000
    torch.nn.functional.cross_entropy(logits, logits.argmax(dim=1)).backward()
    expected = -(model(x - 0.0014 / 0.5 * x.grad.sign()).logits / 1000).softmax(dim=1).max(dim=1).values.detach()

    odin = Odin(description.head)
    method = Masked(Mask(np.array(masked), np.zeros(32)), False, odin) if masked else odin
    found = OdinRuntime.start(Encoder(spec=description.spec), method)(images)[:, 0]
    np.testing.assert_allclose(found, expected, atol=3e-8)
    assert (found < -logits.softmax(dim=1).max(dim=1).values.detach().numpy() - 6e-8).all()


@pytest.mark.parametrize("name", ["clip", "vit"])
@pytest.mark.parametrize("precision", ["int8", "fp16", "bf16"])
def test_lower_precisions_stay_close(folders, name, precision):
    spec = describe(folders[name]).spec
    exact, rough = (Encoder(spec=replace(spec, precision=p)).start()(pixels(spec)) for p in ("fp32", precision))
    assert 0.995 < least_cosine(exact, rough) < 1 - 1e-9


def test_int8_is_refused_where_it_would_do_nothing(folders):
    with pytest.raises(InputError, match="transformer models"):
        Encoder(spec=replace(describe(folders["resnet"]).spec, precision="int8")).start()


@pytest.mark.parametrize("seed", range(5))
def test_int8_weights_cannot_saturate_a_pair_sum(seed):
    weight = np.random.default_rng(seed).standard_t(3, (64, 50)).astype(np.float32)
    integers, scale = round_weights(weight)
    pairs = integers.astype(int).reshape(32, 2, 50)
    assert 255 * max(pairs.clip(min=0).sum(axis=1).max(), -pairs.clip(max=0).sum(axis=1).min()) < 2**15
    assert (np.abs(integers * scale - weight) <= scale * 0.5001).all()


def test_a_model_that_does_not_convert_runs_in_torch_and_says_so(folders, monkeypatch, tmp_path, warned):
    monkeypatch.setenv("GRIC_RAY_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: 1 / 0)
    assert isinstance(Encoder(spec=describe(folders["vit"]).spec).start(), TorchRuntime)
    assert warned == ["The model does not convert to ONNX (division by zero), so PyTorch runs it, which is slower."]


def test_a_full_cache_is_one_error_that_gives_its_space_back_and_is_not_remembered(folders, tmp_path, monkeypatch):
    def half_written(model, example, path, **_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setenv("GRIC_RAY_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.onnx, "export", half_written)
    for _ in range(2):
        with pytest.raises(StorageError, match=r"GRIC_RAY_CACHE.*No space left"):
            Encoder(spec=describe(folders["vit"]).spec).start()
        assert list(tmp_path.rglob("*.onnx")) == []


def test_out_of_memory_means_a_smaller_batch(clip):
    spec, sizes, room = describe(clip).spec, [], 2
    tower = load_tower(spec)
    expected = TorchRuntime(tower, CPU, "fp32", 8)(pixels(spec))

    def limited(_, arguments):
        sizes.append(len(arguments[0]))
        if sizes[-1] > room:
            raise torch.OutOfMemoryError

    tower.register_forward_pre_hook(limited)
    runtime = TorchRuntime(tower, CPU, "fp32", 8)
    np.testing.assert_allclose(runtime(pixels(spec)), expected, atol=1e-5)
    assert sizes == [5, 4, 2, 2, 1]
    room = 0
    with pytest.raises(InputError, match="too little memory"):
        runtime(pixels(spec))


def test_a_compiled_model_sees_one_shape_and_gives_the_same_embeddings(clip, monkeypatch):
    spec, graphs, real = describe(clip).spec, [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model, **options: real(model, backend=backend, **options))
    plain, compiled = (TorchRuntime(load_tower(spec), CPU, "fp32", 2, compile=c) for c in (False, True))
    compiled(pixels(spec)[:2])
    traced = len(graphs)
    np.testing.assert_allclose(compiled(pixels(spec)), plain(pixels(spec)), atol=1e-5)
    assert len(graphs) == traced > 0


def test_text_is_encoded_once_a_model(clip):
    spec, asked = replace(describe(clip).spec, fingerprint="made up"), []

    def encode(texts):
        asked.append(texts)
        return np.array([np.arange(24) + len(text) for text in texts], np.float32)

    first = text_embeddings(spec, ["a", "bb", "a"], encode)
    np.testing.assert_array_equal(text_embeddings(spec, ["ccc", "a"], encode)[1], first[0])
    assert asked == [["a", "bb"], ["ccc"]]


def test_a_model_is_known_by_its_weights_and_not_its_folder(clip, tmp_path):
    spec = describe(clip).spec
    assert describe(str(shutil.copytree(clip, tmp_path / "copy"))).spec.is_model_of(spec)
    assert not describe(models.clip(tmp_path / "copy", seed=1)).spec.is_model_of(spec)


def test_unusable_checkpoints_are_refused(clip, tmp_path):
    folder = shutil.copytree(clip, tmp_path / "model")
    weights = safetensors.torch.load_file(Path(clip) / "model.safetensors")
    del weights["visual_projection.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match="lacks 1 of its model's weights"):
        describe(str(folder))
    (folder / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(InputError, match="is not a CLIP"):
        describe(str(folder))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled ones are not loaded"):
        describe(str(folder))


@pytest.mark.parametrize("kind", ["dinov2", "naflex"])
def test_images_of_any_shape_embed_as_in_transformers(tmp_path, kind):
    folder = getattr(models, kind)(tmp_path)
    spec, model = describe(folder).spec, hf.AutoModel.from_pretrained(folder)
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    sizes = [(64, 64), (200, 30), *np.random.default_rng(0).integers(20, 300, (20, 2)).tolist()]
    images = [picture((100, 120, 140), seed, tuple(size)) for seed, size in enumerate(sizes)]
    with torch.no_grad():
        run = model.get_image_features if kind == "naflex" else model
        expected = run(**processor(images, return_tensors="pt")).pooler_output
    found = Encoder(spec=spec).start_torch()([resize(image, spec.preprocessing) for image in images])
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert EncoderSpec.from_json(json.loads(json.dumps(spec.to_json()))) == spec


@pytest.mark.parametrize("kind", ["clip", "siglip", "resnet", "vit", "dinov2"])
def test_every_family_gives_a_grid_of_patches(tmp_path, kind):
    spec = describe(getattr(models, kind)(tmp_path)).spec
    patches = PatchEncoder(Encoder(spec=spec))([np.zeros((32, 32, 3), np.uint8)] * 2)
    assert patches.shape == (2, 4, 4, 32)


def test_an_image_that_overflows_fp16_is_embedded_in_fp32(clip, tmp_path, warned):
    folder = shutil.copytree(clip, tmp_path / "loud")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["vision_model.embeddings.patch_embedding.weight"].fill_(300).add_(torch.randn(32, 3, 8, 8))
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    spec = describe(str(folder)).spec
    images = [np.full((32, 32, 3), level, np.uint8) for level in (115, 255, 120)]
    half = Encoder(spec=replace(spec, precision="fp16"), on_gpu=True)
    assert np.isfinite(half.start_torch()(images)).all(axis=1).tolist() == [True, False, True]
    found = half.start()(images)
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found[1], Encoder(spec=spec).start_torch()(images)[1], atol=1e-3)
    assert sum(message.startswith("fp16 overflows") for message in warned) == 1


@pytest.mark.parametrize(
    ("apple", "nvidia", "fault", "expected"),
    [
        (True, False, None, ("mps", None)),
        (False, True, None, ("cuda", None)),
        (False, True, "CUDA error: no kernel image\nmore", ("cpu", "CUDA error: no kernel image")),
        (False, False, None, ("cpu", f"torch {torch.__version__} is not built for it")),
    ],
)
def test_a_gpu_counts_only_if_a_kernel_runs_on_it(monkeypatch, apple, nvidia, fault, expected):
    def ones(*shape, device, **_):
        if fault:
            raise RuntimeError(fault)
        return torch.zeros(shape)

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: apple)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: nvidia)
    monkeypatch.setattr(torch, "ones", ones)
    assert usable_gpu() == expected


def test_the_gpus_jpeg_decoder_waits_for_the_stream_whose_memory_it_takes(clip, monkeypatch):
    events = []

    def decode_jpeg(files, *_):
        events.append("decode")
        return [torch.zeros(3, 40, 40, dtype=torch.uint8)] * len(files)

    fake = types.SimpleNamespace(decode_jpeg=decode_jpeg, ImageReadMode=types.SimpleNamespace(RGB=3))
    monkeypatch.setitem(sys.modules, "torchvision.io", fake)
    stream = types.SimpleNamespace(synchronize=lambda: events.append("wait"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    found = decode_jpegs([np.zeros(9, np.uint8)], describe(clip).spec.preprocessing, torch.device("cuda"))
    assert (events, found.shape) == (["wait", "decode"], (1, 32, 32, 3))


def test_a_compiled_model_gets_full_batches_of_real_images(tmp_path, monkeypatch):
    """NaFlex reads the shape of each image from its pixels, so filling a batch with zeros would make it fail."""
    sizes = []
    monkeypatch.setattr(torch, "compile", lambda tower, **_: lambda batch: sizes.append(len(batch)) or tower(batch))
    spec = describe(models.naflex(tmp_path)).spec
    found = Encoder(spec=spec, compile=True).start_torch()(pixels(spec))
    np.testing.assert_allclose(found, Encoder(spec=spec).start_torch()(pixels(spec)), atol=1e-5)
    assert sizes == [4, 4]


def test_a_model_that_cannot_be_compiled_runs_as_it_is(clip, monkeypatch, warned):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=no_compiler))
    monkeypatch.setattr(Tower, "forward", lambda _, batch: batch.float().mean(dim=(1, 2)))  # quick to trace
    spec = describe(clip).spec
    found = Encoder(spec=spec, compile=True).start_torch()(pixels(spec))
    np.testing.assert_allclose(found, np.mean(pixels(spec), axis=(1, 2)), rtol=1e-5)
    assert [message.startswith("torch.compile failed") for message in warned] == [True]


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])
def test_weights_that_do_not_fit_on_the_gpu_give_a_plain_error(clip, monkeypatch, fault):
    def move(*_):
        raise fault

    monkeypatch.setattr(Tower, "to", move)
    for start in (Encoder.start_torch, PatchEncoder):
        with pytest.raises(InputError, match="too little memory for the model"):
            start(Encoder(spec=describe(clip).spec))


def test_fp32_convolutions_are_not_rounded_in_any_runtime(clip, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    Encoder(spec=describe(clip).spec).claim_device()
    assert not torch.backends.cudnn.allow_tf32
