"""Knows a checkpoint's files, and which of several copies of its weights is the one that gets loaded."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gric_ray.errors import InputError, first_line

WEIGHTS_SUFFIX = ".safetensors"
CONFIG_SUFFIXES = (".json", ".model", ".txt")
OPEN_CLIP_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors")  # as open_clip ranks them

# Maps each weight file that was not downloaded to its SHA-256, which is part of the model's fingerprint.
SKIPPED_WEIGHTS = "gric-ray-skipped-weights.json"


def read_config(path: Path) -> dict[str, Any]:
    """Read one of a checkpoint's JSON files. A missing file gives an empty dict."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot load the model: {path} is not a JSON object ({first_line(error)})") from error


def weights_in(folder: Path) -> set[str]:
    """Return the names of all the weight files in a folder."""
    return {path.name for path in folder.glob(f"*{WEIGHTS_SUFFIX}")}


def weights_to_load(folder: Path, available: Collection[str]) -> set[str]:
    """Choose, by the configuration in `folder`, the weight files that the model is loaded from.

    The transformers copy comes first, then open_clip's. For any other layout, all of `available` may be needed.
    """
    config = read_config(folder / "config.json")
    if config.get("model_type"):
        if config.get("transformers_weights") or (folder / "adapter_config.json").exists():
            return set(available)
        if "model.safetensors" in available:
            return {"model.safetensors"}
        shards = set(read_config(folder / "model.safetensors.index.json").get("weight_map", {}).values())
        if not shards.isdisjoint(available):
            return shards
    return next(({name} for name in OPEN_CLIP_WEIGHTS if name in available), set(available))
