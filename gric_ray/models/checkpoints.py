"""Resolves a hub name, folder or URL to a local folder of safetensors weights. Pickled weights are never loaded."""

import hashlib
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.sources.file_ranges import every_file
from gric_ray.errors import InputError, StorageError, first_line, is_full_disk
from gric_ray.io import files
from gric_ray.models.cache import cached

log = logging.getLogger(__name__)

ALIASES = {"rn50x4": "timm/resnet50x4_clip.openai"}

_CHECKPOINT_SUFFIXES = (".json", ".safetensors", ".model", ".txt")


@dataclass(frozen=True)
class Checkpoint:
    """A model's files on this machine."""

    model: str
    folder: Path
    revision: str | None = None

    @property
    def weights(self) -> list[Path]:
        return sorted(self.folder.glob("*.safetensors"))

    @property
    def version(self) -> list[tuple[str, int, int]]:
        """The files' paths, sizes and modification times: a cheap cache key that changes when any of them does."""
        found = (path for path in sorted(self.folder.iterdir()) if path.suffix in _CHECKPOINT_SUFFIXES)
        return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in found]

    @property
    def fingerprint(self) -> str:
        """A hash of the weights, which identifies the model under any name or in any folder."""

        def build(folder: Path) -> None:
            digest = hashlib.sha256()
            for path in self.weights:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            (folder / "sha256").write_text(digest.hexdigest()[:32])

        return (cached("fingerprints", self.version, build) / "sha256").read_text()


def read_config(path: Path) -> dict[str, Any]:
    """Read one of a checkpoint's JSON files. A missing file gives an empty dict."""
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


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
        folder = _find_downloaded(name, revision) or _download(name, revision)
        checkpoint = Checkpoint(name, folder, folder.name)
    if not checkpoint.weights:
        raise InputError(f"{model} has no .safetensors weights, and pickled ones are not loaded: use save_pretrained")
    return checkpoint


def _copy_to_cache(url: str) -> Path:
    wanted = [file for file in every_file(url) if "/" not in file.name and file.name.endswith(_CHECKPOINT_SUFFIXES)]
    return cached("models", wanted, lambda to: [(to / file.name).write_bytes(files.read(file.url)) for file in wanted])


def _find_downloaded(name: str, revision: str | None) -> Path | None:
    """Return the snapshot that an earlier download completed, without contacting the hub."""
    record = _snapshot_record(name, revision)
    folder = Path(record.read_text()) if record.exists() else None
    return folder if folder and any(folder.glob("*.safetensors")) else None


def _snapshot_record(name: str, revision: str | None) -> Path:
    """Return the cache file that records where a hub snapshot was downloaded to."""
    return cached("snapshots", (name, revision), lambda _: None) / "folder"


def _download(name: str, revision: str | None) -> Path:
    import huggingface_hub as hub

    def snapshot(revision: str | None) -> Path:
        patterns = [f"*{suffix}" for suffix in _CHECKPOINT_SUFFIXES]
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))

    log.info("Fetching %s", name)
    try:
        try:
            folder = snapshot(revision)
        except hub.errors.LocalEntryNotFoundError:
            # A mirror may name a newer commit than it has. A file that it serves tells which one it does have.
            folder = snapshot(Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent.name)
        if not any(folder.glob("*.safetensors")):
            # Older repositories, such as openai/clip-vit-base-patch16, have safetensors only in a pull request.
            requests = hub.get_repo_discussions(name, author="SFconvertbot", discussion_type="pull_request")
            if conversion := next(iter(requests), None):
                folder = snapshot(conversion.git_reference)
    except Exception as error:  # the hub's errors come from three libraries, and share no base
        if is_full_disk(error):
            raise StorageError(f"no space left to download {name}; free some, or set HF_HOME") from error
        if any(isinstance(cause, hub.errors.GatedRepoError) for cause in (error, error.__cause__)):
            raise InputError(f"the model {name} is gated: accept its terms on the hub, and set HF_TOKEN") from error
        raise InputError(f"unknown model {name}: not a folder, and the hub says: {first_line(error)}") from error
    for key in {revision, folder.name}:
        files.write(str(_snapshot_record(name, key)), str(folder).encode())
    return folder


def checkpoint_of(spec: EncoderSpec) -> Checkpoint:
    """Fetch the checkpoint for a spec, and check that its weights are the ones that the driver used."""
    checkpoint = fetch(spec.model, spec.revision)
    if checkpoint.fingerprint != spec.fingerprint:
        raise InputError(f"the weights in {spec.model} are no longer those of {spec}")
    return checkpoint
