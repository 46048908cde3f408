"""Fingerprints by which a file, or a whole set, is known again. None of them changes when the files are moved."""

import os
import posixpath
import re
from collections.abc import Iterable, Sequence

import pyarrow as pa

from gric_ray.data.sources.base import BOX, Item, to_items
from gric_ray.data.sources.walk import File, stat_file
from gric_ray.io import tables

_SAMPLES, _FIRST_IMAGES = 4, 64
_QUOTED_PATH = re.compile(r"""(?s)['"](?:/|\w+://).*['"]""")  # a listing adds it to a time in whole seconds


def file_state(size: int, version: str) -> str:
    """Return a file's size and its modification time or ETag, as one text."""
    return f"{size}:{_QUOTED_PATH.sub('', version.partition(BOX)[0])}"


def state_at(url: str) -> str | None:
    """Return the `file_state` of a file as it is now, or None if it is not there."""
    file = stat_file(url, "")
    return None if file.problem else file_state(file.size, file.version)


def image_fingerprint(item: Item) -> str:
    """Fingerprint one image by its file's name, size and time, and by its place in that file."""
    name = posixpath.basename(item.url.partition(b"?")[0])
    return "file:" + tables.digest_of([name, file_state(item.file_size, item.version), item.position, item.box])


def vector_fingerprint(file_name: str, vector_hash: int) -> str:
    """Fingerprint one of a user's embeddings by its file's name and its `hash_vectors`."""
    return "vector:" + tables.digest_of([file_name, int(vector_hash)])


def version_of_shards(source_key: str, shard_keys: Iterable[str]) -> str:
    """Return the version of a set of images. A shard's key changes with any of its files or labels."""
    return tables.digest_of([source_key, *sorted(shard_keys)])


def version_of_files(source_key: str, found: Sequence[File]) -> str:
    """Return the version of a set that is files of embeddings."""
    return tables.digest_of([source_key, *sorted((file.name, file_state(file.size, file.version)) for file in found)])


def first_files(listing: pa.Table) -> list[File]:
    """Return the files of a listing's first few images, each named by its image's id."""
    items = to_items(listing[:_FIRST_IMAGES])
    return [File(os.fsdecode(item.url), item.id, item.file_size, item.version, item.problem) for item in items]


def sample_states(root: str, found: Sequence[File]) -> dict[str, str]:
    """Return the states of a few of these files, by their paths from `root`."""
    inside = [file for file in found if file.url.startswith(f"{root}/") and not file.problem]
    chosen = inside[:: max(len(inside) // _SAMPLES, 1)][:_SAMPLES]
    return {file.url[len(root) + 1 :]: file_state(file.size, file.version) for file in chosen}
