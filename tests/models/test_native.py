"""CLIP, SigLIP and DINOv2 without transformers."""

import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.numpy import load_file, save_file

import gric_ray
from benchmarks.inputs import CLIP_TOWERS, random_clip
from gric_ray import Settings
from gric_ray.data.embeddings.spec import FIRST_RECIPE, NATIVE_INT8, EncoderSpec
from gric_ray.data.vocabulary import wordnet
from gric_ray.models import cpu, precision
from gric_ray.models.backends.onnx_runtime import OnnxRuntime
from gric_ray.models.encoder import Encoder
from gric_ray.models.model import describe
from gric_ray.models.native import int8_products, kernels, start
from gric_ray.models.native.loading import is_native
from gric_ray.models.native.quantisation import round_weights
from gric_ray.models.native.runtime import NativeRuntime
from gric_ray.models.native.torch_blocks import ATTENTIONS
from gric_ray.models.patch_runtime import PatchEncoder
from gric_ray.models.probe_images import probe_images
from gric_ray.models.spec_choice import SpecChooser
from gric_ray.models.text import encode_texts, text_embeddings
from tests.models.test_encoders import least_cosine, pixels
from tests.support import models

needs_bf16 = pytest.mark.skipif(not cpu.has_bf16(), reason="needs a processor with bf16")


def trained_like(folder, dtype=torch.float32, activation=None, **saving):
    """Saved again with every gain and bias moved, since fresh ones are 1 and 0 and would hide a mistake."""
    model = hf.AutoModel.from_pretrained(folder)
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.data += (0.3 if weight.ndim == 1 else 0.05) * torch.randn_like(weight)
    if activation:
        model.config.vision_config.hidden_act = activation
    (folder / "model.safetensors").unlink()
    model.to(dtype).save_pretrained(folder, **saving)
    return describe(str(folder)).spec


@pytest.fixture(scope="module", params=["clip", "siglip", "dinov2"])
def spec(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    getattr(models, request.param)(folder)
    return trained_like(folder)


def started(spec, name):
    return Encoder(spec=replace(spec, precision=name, recipe=NATIVE_INT8 if name == "int8" else FIRST_RECIPE)).start()


@pytest.mark.parametrize(
    ("name", "least"),
    [("fp32", 0.999999), ("fp16", 0.99999), ("bf16", 0.999), ("int8", 0.998)],
)
def test_each_precision_is_close_to_transformers_whatever_comes_with_an_image(spec, name, least):
    runtime, images = started(spec, name), [*pixels(spec), *probe_images(spec.preprocessing, few=False)]
    assert isinstance(runtime, NativeRuntime) or name == "fp16"  # which has a wrapper
    found = runtime(images)
    assert least_cosine(found, Encoder(spec=spec).start_torch()(images)) > least
    assert np.array_equal(found, np.concatenate([runtime([image]) for image in images]))


@pytest.mark.parametrize(
    ("options", "runs_natively"),
    [
        ({"dtype": torch.bfloat16}, True),
        ({"dtype": torch.float16, "max_shard_size": "40KB"}, True),
        ({"activation": "gelu"}, True),
        ({"activation": "relu"}, False),
    ],
)
def test_checkpoints_as_they_are_saved(clip, tmp_path, options, runs_natively):
    spec = trained_like(shutil.copytree(clip, tmp_path / "model"), **options)
    runtime = Encoder(spec=spec).start()
    assert isinstance(runtime, NativeRuntime) == runs_natively
    np.testing.assert_allclose(runtime(pixels(spec)), Encoder(spec=spec).start_torch()(pixels(spec)), atol=1e-4)


@pytest.mark.parametrize("name", CLIP_TOWERS)
def test_published_clip_configs_take_the_native_path_and_equal_transformers(tmp_path, name):
    """The large ones are narrowed to save time, unless GRIC_RAY_FULL_SIZE is set."""
    tower = CLIP_TOWERS[name]
    if tower and "hidden_size" in tower and not os.environ.get("GRIC_RAY_FULL_SIZE"):
        tower = tower | {key: tower[key] // 16 for key in ("hidden_size", "intermediate_size")}
    spec = describe(random_clip(tmp_path, tower)).spec
    runtime, images = Encoder(spec=spec).start(), probe_images(spec.preprocessing)[:2]
    assert isinstance(runtime, NativeRuntime)
    np.testing.assert_allclose(runtime(images), Encoder(spec=spec).start_torch()(images), atol=1e-4)
    shutil.rmtree(tmp_path)


def test_the_older_config_key_overrules_the_newer_even_with_its_defaults(clip, tmp_path):
    spec = trained_like(folder := shutil.copytree(clip, tmp_path / "model"))
    config, expected = json.loads((folder / "config.json").read_text()), Encoder(spec=spec).start()(pixels(spec))
    config["vision_config_dict"] = {key: value for key, value in config["vision_config"].items() if key != "hidden_act"}
    config["vision_config"] |= {"hidden_act": "gelu", "num_attention_heads": 4}
    (folder / "config.json").write_text(json.dumps(config))
    for load in (Encoder.start, Encoder.start_torch):
        np.testing.assert_allclose(load(Encoder(spec=spec))(pixels(spec)), expected, atol=1e-4)


@pytest.mark.parametrize("crop", [(16, 16), (32, 32), (44, 44), (24, 56)])
def test_dinov2_gives_transformers_embedding_and_patches_at_any_size(tmp_path, crop):
    spec = trained_like(Path(models.dinov2(tmp_path)))
    encoder = Encoder(spec=replace(spec, preprocessing=replace(spec.preprocessing, crop=crop)))
    images = list(np.random.default_rng(0).integers(256, size=(3, *crop, 3), dtype=np.uint8))
    scaled = ((np.stack(images) - spec.preprocessing.mean) / spec.preprocessing.std).transpose(0, 3, 1, 2)
    tokens = hf.AutoModel.from_pretrained(tmp_path)(torch.tensor(scaled).float()).last_hidden_state.detach()
    np.testing.assert_allclose(encoder.start()(images), tokens[:, 0], atol=1e-4)
    patches = torch.nn.functional.normalize(tokens[:, 1:], dim=-1).unflatten(1, (crop[0] // 8, crop[1] // 8))
    np.testing.assert_allclose(PatchEncoder(encoder)(images), patches, atol=1e-4)


def test_a_dinov2_with_a_gated_mlp_is_left_to_transformers(tmp_path):
    config = hf.AutoConfig.from_pretrained(models.dinov2(tmp_path), use_swiglu_ffn=True)
    assert is_native(tmp_path)
    hf.Dinov2Model(config).save_pretrained(tmp_path)
    assert not is_native(tmp_path)


def with_outliers(folder):
    """Make one unit of an MLP thousands of times larger than the rest."""
    weights, layer = load_file(folder / "model.safetensors"), "vision_model.encoder.layers.1.mlp"
    weights[f"{layer}.fc1.bias"][5], weights[f"{layer}.fc2.weight"][:, 5] = 5000, 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return describe(str(folder)).spec


def test_a_layer_with_outliers_stays_in_floats_and_a_detector_remembers_that(in_process, clip, images, tmp_path):
    sound = replace(trained_like(folder := shutil.copytree(clip, tmp_path / "model")), precision="int8")
    assert precision.check_int8(sound) == ((), None)
    spec, settings = with_outliers(folder), Settings(model=folder, precision="int8", detectors="knn")
    fitted = gric_ray.run(images / "id", out=tmp_path / "fit", settings=settings)
    assert any("Keeping 1 layer in fp32" in note and "1.mlp" in note for note in fitted.run["notes"])
    recorded = gric_ray.Detector.load(tmp_path / "fit/detector").encoder
    assert recorded.float_layers == ("1.mlp",)
    assert EncoderSpec.from_json(json.loads(json.dumps(recorded.to_json()))) == recorded
    exact, unchecked = Encoder(spec=spec).start()(pixels(spec)), replace(recorded, float_layers=())
    assert least_cosine(Encoder(spec=recorded).start()(pixels(spec)), exact) > 0.998
    assert least_cosine(Encoder(spec=unchecked).start()(pixels(spec)), exact) < 0.99
    assert SpecChooser(describe(spec.model), Settings(), "cpu").for_detector(unchecked).float_layers == ()


@pytest.mark.parametrize("float_layers", [(), ("0.attention", "1.mlp"), ("0.attention", "1.attention", "1.mlp")])
@pytest.mark.parametrize("fastest", ["fp32", pytest.param("bf16", marks=needs_bf16)])
def test_int8_holds_in_whichever_engine_a_processor_would_choose(spec, monkeypatch, fastest, float_layers):
    monkeypatch.setattr(start, "fastest_float", lambda: fastest)
    runtime, images = started(replace(spec, float_layers=float_layers), "int8"), pixels(spec)
    assert (runtime._runner._blocks.__module__ == kernels.__name__) == (fastest == "bf16")
    assert least_cosine(runtime(images), started(spec, "fp32")(images)) > (0.9995 if len(float_layers) == 3 else 0.998)
    assert np.array_equal(runtime(images * 3)[-1], runtime(images[-1:])[0])


@needs_bf16
def test_int8_falls_back_to_onnx_runtime_if_torchs_private_operators_change(spec, monkeypatch, warned):
    monkeypatch.setattr(start, "fastest_float", lambda: "bf16")
    monkeypatch.setattr(int8_products, "private_ops_work", int8_products.private_ops_work.__wrapped__)
    monkeypatch.setattr(torch.ops, "onednn", None)
    assert least_cosine(*(started(spec, name)(pixels(spec)) for name in ("fp32", "int8"))) > 0.998
    assert "int8 operators cannot be used" in warned[-1]


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_bf16_holds_with_whichever_attention_a_processor_would_choose(spec, monkeypatch, attention):
    monkeypatch.setattr(kernels, "ATTENTIONS", dict.fromkeys(ATTENTIONS, ATTENTIONS[attention]))
    assert least_cosine(*(started(spec, name)(pixels(spec)) for name in ("fp32", "bf16"))) > 0.999


def test_bf16_is_imitated_where_the_processor_lacks_it_and_that_is_said(spec, monkeypatch, warned):
    monkeypatch.setattr(cpu, "has_bf16", lambda: False)
    assert 0.999 < least_cosine(*(started(spec, name)(pixels(spec)) for name in ("fp32", "bf16"))) < 1 - 1e-7
    assert warned == ["This processor has no bf16, so it is imitated, which is slower than fp32."]


def test_an_int8_record_keeps_its_recipe(clip):
    record = replace(describe(clip).spec, precision="int8").to_json()
    assert "recipe" not in record
    old = EncoderSpec.from_json(json.loads(json.dumps(record)))
    assert isinstance(Encoder(spec=old).start(), OnnxRuntime)
    new = EncoderSpec.from_json(replace(old, recipe=NATIVE_INT8).to_json())
    assert new.identity != old.identity
    assert isinstance(Encoder(spec=new).start(), NativeRuntime)


@pytest.mark.parametrize("seed", range(4))
def test_gptq_lowers_the_error_and_cannot_saturate_a_pair_sum(seed):
    random = np.random.default_rng(seed)
    weight = torch.tensor(random.standard_t(3, (50, 130)), dtype=torch.float32)
    inputs = torch.tensor(random.normal(size=(500, 20)) @ random.normal(size=(20, 130)), dtype=torch.float32)
    errors = []
    for integers, scale in (round_weights(weight, None), round_weights(weight, inputs)):
        pairs = integers.int().unflatten(1, (-1, 2))
        assert 255 * max(pairs.clamp(min=0).sum(dim=2).max(), -pairs.clamp(max=0).sum(dim=2).min()) < 2**15
        errors.append(((weight - integers * scale[:, None]) @ inputs.T).norm())
    assert errors[1] < 0.6 * errors[0]


def test_many_words_take_int8_and_never_stand_in_for_a_prompt(tmp_path):
    models.siglip(tmp_path)
    spec, words = trained_like(tmp_path), list(dict.fromkeys(wordnet.lexicon()))[:300]

    def encode(texts, **options):
        return encode_texts(spec, texts, 1, **options)

    rough, exact = text_embeddings(spec, words, encode, rough=True), text_embeddings(spec, words, encode)
    assert 0.998 < least_cosine(rough, exact) < 1 - 1e-6
    assert least_cosine(exact, encode(words)) > 1 - 1e-6


@pytest.mark.parametrize(
    ("has_bf16", "fastest", "least", "expected"),
    [
        (False, "bf16", 0.9, "fp32"),
        (True, "fp32", 0.9, "fp32"),
        (True, "bf16", 0.999, "bf16"),
        (True, "bf16", 1, "fp32"),
    ],
)
def test_auto_takes_bf16_where_it_is_quicker_and_close(clip, tmp_path, monkeypatch, has_bf16, fastest, least, expected):
    monkeypatch.setenv("GRIC_RAY_CACHE", str(tmp_path))
    monkeypatch.setattr(precision, "cpu", type("Fake", (), {"has_bf16": lambda: has_bf16, "key": lambda: 0}))
    monkeypatch.setattr(precision, "fastest_float", lambda: fastest)
    monkeypatch.setattr(precision, "MIN_COSINE", least)
    name, note = precision.best_on_cpu(spec := describe(clip).spec)
    assert (name, bool(note), precision.is_auto_cached(spec)) == (expected, least == 1, True)


@pytest.mark.parametrize(("cost", "winner"), [(0.5, "second"), (0.9, "first"), (2, "first")])
def test_a_benchmark_is_run_once_and_won_only_clearly(monkeypatch, cost, winner):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[-1])
    ways = {"first": lambda: now.append(now[-1] + 1), "second": lambda: now.append(now[-1] + cost)}
    assert cpu.fastest(cost, lambda: ways) == cpu.fastest(cost, dict) == winner


@pytest.mark.parametrize(
    ("name", "recipe", "device", "is_fast"),
    [
        ("fp32", FIRST_RECIPE, "cpu", False),
        ("bf16", FIRST_RECIPE, "cpu", False),
        ("int8", NATIVE_INT8, "cpu", False),
        ("int8", FIRST_RECIPE, "cpu", True),
        ("fp16", FIRST_RECIPE, "cuda", True),
    ],
)
def test_auto_decodes_exactly_where_the_model_takes_far_longer(clip, name, recipe, device, is_fast):
    model = replace(describe(clip), weight_bytes=800 << 20)
    spec = replace(model.spec, precision=name, recipe=recipe)
    assert SpecChooser(model, Settings(), device).like(spec, binding=False).decoding == ("fast" if is_fast else "exact")
