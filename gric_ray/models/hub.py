"""Downloads a checkpoint from the Hugging Face hub: its configuration, and only the weights that will be loaded."""

import glob
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from gric_ray.errors import GricRayError, InputError, StorageError, first_line, is_full_disk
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

log = logging.getLogger(__name__)

_REFUSALS = (400, 401, 403, 404, 410)  # the hub answers 401 for a repository that is absent or private


def snapshot_of(name: str, revision: str | None) -> Path:
    """Return the folder of a repository's snapshot. The hub is contacted only if no earlier download was completed."""
    record = _snapshot_record(name, revision)
    if record.exists() and weights_in(folder := Path(record.read_text())):
        return folder
    log.info("Fetching %s", name)
    try:
        folder = _download(name, revision)
    except GricRayError:
        raise
    except Exception as error:  # the hub's errors come from three libraries, and share no base
        raise _explained(name, error) from error
    for key in {revision, folder.name}:
        files.write(str(_snapshot_record(name, key)), str(folder).encode())
    return folder


def _snapshot_record(name: str, revision: str | None) -> Path:
    """Return the cache file that records where a hub snapshot was downloaded to."""
    return cached("snapshots", (name, revision), lambda _: None) / "folder"


def _download(name: str, revision: str | None) -> Path:
    import huggingface_hub as hub

    try:
        folder = _download_revision(name, revision)
    except hub.errors.LocalEntryNotFoundError as error:
        if not _is_refusal(error):
            raise
        # A mirror may advertise a commit that it lacks, so take the commit of the config.json that it serves.
        folder = _download_revision(name, Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent.name)
    if not weights_in(folder):
        # Older repositories, such as openai/clip-vit-base-patch16, have safetensors only in a pull request.
        requests = hub.get_repo_discussions(name, author="SFconvertbot", discussion_type="pull_request")
        if conversion := next(iter(requests), None):
            folder = _download_revision(name, conversion.git_reference)
    return folder


def _download_revision(name: str, revision: str | None) -> Path:
    """Download the configuration, and then the weights that it calls for, from one commit."""
    import huggingface_hub as hub

    def snapshot(revision: str | None, patterns: Iterable[str]) -> Path:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=[*patterns], ignore_patterns="*/*"))

    folder = snapshot(revision, (f"*{suffix}" for suffix in CONFIG_SUFFIXES))
    try:
        listed = [file for file in hub.list_repo_tree(name, revision=folder.name) if isinstance(file, hub.RepoFile)]
    except Exception:  # offline or in an outage, the hub's own cache may hold a model that is ready to load
        present = weights_in(folder)
        skipped = read_config(folder / SKIPPED_WEIGHTS)
        if present and weights_to_load(folder, {*present, *skipped}) <= present:
            return folder
        raise
    hashes = {file.path: file.lfs and file.lfs.sha256 for file in listed if file.path.endswith(WEIGHTS_SUFFIX)}
    needed = weights_to_load(folder, hashes) | weights_in(folder)
    # A file with no published hash is downloaded even if it is not loaded, since the fingerprint covers it.
    skipped = {file: sha256 for file, sha256 in hashes.items() if sha256 and file not in needed}
    if skipped and skipped != read_config(folder / SKIPPED_WEIGHTS):
        files.write(str(folder / SKIPPED_WEIGHTS), json.dumps(skipped).encode())
    if wanted := hashes.keys() - skipped.keys():
        snapshot(folder.name, map(glob.escape, wanted))
    return folder


def _explained(name: str, error: Exception) -> GricRayError:
    """Tell a model that the hub refuses from one that could not be downloaded."""
    from huggingface_hub import errors

    if is_full_disk(error):
        return StorageError(f"no space left to download {name}; free some, or set HF_HOME")
    causes = list(_causes(error))
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return InputError(f"the model {name} is gated: accept its terms on the hub, and set HF_TOKEN")
    if isinstance(error, errors.HFValidationError) or _is_refusal(error):
        return InputError(f"unknown model {name}: not a folder, and the hub says: {first_line(error)}")
    if any(isinstance(cause, errors.OfflineModeIsEnabled) for cause in causes):
        return StorageError(f"the model {name} is not on this machine, and HF_HUB_OFFLINE forbids a download")
    return StorageError(
        f"cannot download the model {name} from the hub ({first_line(causes[-1])}); "
        "try again later, or give --model a folder or a URL"
    )


def _is_refusal(error: BaseException) -> bool:
    """Tell whether the hub gave an answer that trying again would not change."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return any(getattr(response, "status_code", None) in _REFUSALS for response in responses)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
