"""Generates JPEGs and random-weight models, so that the speed benchmarks need no data set."""

import io
import json
import platform
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24}
_HUGE = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 16, "num_hidden_layers": 32}
# Each CLIP's `vision_config_dict`, which holds only what differs from B/32.
CLIP_TOWERS = {
    "B/32": None,
    "B/16": {"patch_size": 16},
    "L/14": _LARGE | {"patch_size": 14},
    "L/14-336": _LARGE | {"patch_size": 14, "image_size": 336},
    "LAION H/14": _HUGE | {"patch_size": 14, "hidden_act": "gelu"},
}


def jpegs(count: int) -> Iterator[bytes]:
    """Yield crops of scikit-learn's two photos at 500 × 375, the usual size of an ImageNet JPEG."""
    from sklearn.datasets import load_sample_images

    photos, random = load_sample_images().images, np.random.default_rng(0)
    for number in range(count):
        top, left = random.integers(0, 52), random.integers(0, 140)
        crop = photos[number % 2][top : top + 375, left : left + 500, random.permutation(3)]
        data = io.BytesIO()
        Image.fromarray(crop).save(data, "JPEG", quality=90)
        yield data.getvalue()


def write_jpegs(folder: Path, count: int) -> Path:
    folder.mkdir(parents=True)
    for number, data in enumerate(jpegs(count)):
        (folder / f"{number:07}.jpg").write_bytes(data)
    return folder


def write_shards(folder: Path, files: Iterable[bytes], shards: int) -> Path:
    """Write identical tar shards of `files`. They are hard links to one tar, to save disk space."""
    folder.mkdir(parents=True)
    with tarfile.open(folder / "0.tar", "w") as tar:
        for number, data in enumerate(files):
            member = tarfile.TarInfo(f"{number:05}.jpg")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    for shard in range(1, shards):
        (folder / f"{shard}.tar").hardlink_to(folder / "0.tar")
    return folder


def random_siglip(folder: Path, *, near_free: bool, side: int = 224) -> str:
    """Save a random-weight SigLIP B/16 for `side` px. With `near_free`, save a tiny model with the same input size."""
    import transformers as hf

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    tiny = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = {"image_size": side} | (tiny | {"patch_size": side // 4} if near_free else {})
    hf.SiglipModel(hf.SiglipConfig(text_config=tiny, vision_config=vision)).save_pretrained(folder)
    hf.SiglipImageProcessorPil(size={"height": side, "width": side}).save_pretrained(folder)
    return str(folder)


def random_clip(folder: Path, tower: dict | None = CLIP_TOWERS["B/16"]) -> str:
    """Save a random-weight CLIP with a tiny text tower, and a config.json in the older form that OpenAI's have."""
    import transformers as hf

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    hf.set_seed(0)
    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = hf.CLIPConfig(text_config=text, vision_config=tower)
    hf.CLIPModel(config).save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"text_config_dict": None, "vision_config_dict": tower}))
    side = config.vision_config.image_size
    hf.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=side).save_pretrained(folder)
    return str(folder)


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    memory = psutil.virtual_memory().total / 2**30
    return f"{name[1] if name else platform.processor()}, {psutil.cpu_count()} cores, {memory:.0f} GiB"
