"""Resolves a hub name, folder or URL to a local folder of safetensors weights. Pickled weights are never loaded."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.sources.file_ranges import every_file
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.models.cache import cached
from gric_ray.models.checkpoint_files import (
    CONFIG_SUFFIXES,
    SKIPPED_WEIGHTS,
    WEIGHTS_SUFFIX,
    read_config,
    weights_in,
    weights_to_load,
)
from gric_ray.models.hub import snapshot_of

ALIASES = {"rn50x4": "timm/resnet50x4_clip.openai"}

_CHECKPOINT_SUFFIXES = (*CONFIG_SUFFIXES, WEIGHTS_SUFFIX)


@dataclass(frozen=True)
class Checkpoint:
    """A model's files on this machine."""

    model: str
    folder: Path
    revision: str | None = None

    @property
    def weights(self) -> list[Path]:
        """The files that the model is loaded from. The folder may hold other copies too."""
        return [self.folder / name for name in sorted(weights_to_load(self.folder, weights_in(self.folder)))]

    @property
    def version(self) -> list[tuple[str, int, int]]:
        """The files' paths, sizes and modification times: a cheap cache key that changes when any of them does."""
        found = (path for path in sorted(self.folder.iterdir()) if path.suffix in _CHECKPOINT_SUFFIXES)
        return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in found]

    @property
    def fingerprint(self) -> str:
        """A hash of the weights, which identifies the model under any name or in any folder.

        Stored detectors and embeddings record it, so it covers every copy of the weights, downloaded or not.
        """

        def build(folder: Path) -> None:
            hashes = read_config(self.folder / SKIPPED_WEIGHTS)
            for name in weights_in(self.folder):
                with (self.folder / name).open("rb") as file:
                    hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
            digest = hashlib.sha256(b"".join(bytes.fromhex(hashes[name]) for name in sorted(hashes)))
            (folder / "sha256").write_text(digest.hexdigest()[:32])

        return (cached("fingerprints", self.version, build) / "sha256").read_text()


def is_folder(model: str) -> bool:
    """Tell whether a model name refers to a local folder, rather than to a hub repository or a remote URL."""
    return model.startswith(("/", ".", "~", "file://")) or os.path.exists(model)


def fetch(model: str, revision: str | None = None) -> Checkpoint:
    """Find a model's checkpoint, downloading or copying it to this machine if necessary."""
    if is_folder(model):
        checkpoint = Checkpoint(files.normalise_path(model), Path(files.normalise_path(model)))
        if not checkpoint.folder.is_dir():
            raise InputError(f"no such model folder: {checkpoint.folder}")
    elif "://" in model:
        checkpoint = Checkpoint(model, _copy_to_cache(files.normalise_path(model)))
    else:
        name = ALIASES.get(model.lower(), model)
        folder = snapshot_of(name, revision)
        checkpoint = Checkpoint(name, folder, folder.name)
    if not weights_in(checkpoint.folder):
        raise InputError(f"{model} has no .safetensors weights, and pickled ones are not loaded: use save_pretrained")
    return checkpoint


def _copy_to_cache(url: str) -> Path:
    wanted = [file for file in every_file(url) if "/" not in file.name and file.name.endswith(_CHECKPOINT_SUFFIXES)]
    return cached("models", wanted, lambda to: [(to / file.name).write_bytes(files.read(file.url)) for file in wanted])


def checkpoint_of(spec: EncoderSpec) -> Checkpoint:
    """Fetch the checkpoint for a spec, and check that its weights are the ones that the driver used."""
    checkpoint = fetch(spec.model, spec.revision)
    if checkpoint.fingerprint != spec.fingerprint:
        raise InputError(f"the weights in {spec.model} are no longer those of {spec}")
    return checkpoint
