"""open_clip and --gpu-decode, which need a torchvision built for the installed torch."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.rows import l2_normalise
from gric_ray.errors import BadImageError
from gric_ray.models.encoder import Encoder
from gric_ray.models.model import describe
from gric_ray.models.text import encode_texts
from tests.support.data import encoded, picture

pytest.importorskip("torchvision")
PICTURES = [picture((60 * n, 120, 90), n, size) for n, size in enumerate([(96, 80), (70, 131), (64, 64)])]


def test_a_resnet_clip_matches_open_clip(tmp_path):
    open_clip = pytest.importorskip("open_clip")
    config = open_clip.get_model_config("RN50x4")
    config["vision_cfg"] |= {"image_size": 64, "layers": [1, 1, 1, 1], "width": 8}
    config["text_cfg"] |= {"width": 16, "heads": 2, "layers": 1}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config | {"quick_gelu": True}}))
    safetensors.torch.save_file(open_clip.CLIP(**config).state_dict(), tmp_path / "open_clip_model.safetensors")
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}")

    spec = describe(str(tmp_path)).spec
    found = Encoder(spec=spec).start()([Decoder(spec.preprocessing, 10**8, 10**8)(encoded(p)) for p in PICTURES])
    with torch.no_grad():
        np.testing.assert_allclose(
            found, model.eval().encode_image(torch.stack(list(map(transform, PICTURES)))), atol=1e-4
        )
        np.testing.assert_allclose(
            encode_texts(spec, ["a cat"], 1), model.encode_text(open_clip.tokenize("a cat")), atol=1e-5
        )


def test_jpegs_decoded_on_the_device_match_pillows(clip):
    spec = describe(clip).spec
    runtime, files = (
        Encoder(spec=spec, on_gpu=True).start(),
        [*(encoded(p, "JPEG") for p in PICTURES), encoded(PICTURES[0])],
    )
    usual, on_device = (
        runtime(list(map(Decoder(spec.preprocessing, 10**8, 10**8, leave), files))) for leave in (False, True)
    )
    assert (l2_normalise(usual) * l2_normalise(on_device)).sum(axis=1).min() > 0.9999
    with pytest.raises(BadImageError):
        runtime([np.frombuffer(files[0][:200], np.uint8)])
