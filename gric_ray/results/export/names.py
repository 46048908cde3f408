"""Names the files of a copy, so that no two collide and no label or id can lead out of its folder."""

import posixpath
import re

from gric_ray.data.decoding.formats import is_image_by_name, suffix_of
from gric_ray.io import tables

_UNSAFE = re.compile(r"^\.|[/\\\x00-\x1f]")
_LONGEST_BYTES = 200


def is_safe_path(path: str) -> bool:
    """Tell whether a relative path can be used in the copy as it is."""
    return all(step and _safe(step) == step for step in path.split("/"))


def safe_folder(label: str) -> str:
    """Return the name of a label's folder. One that had to be changed gets a hash, to keep it apart from others."""
    return label if _safe(label) == label else f"{_safe(label)}-{tables.digest_of([label])[:6]}"


def hashed_name(name: str, *identity: str, data: bytes | None = None) -> str:
    """Return the last step of `name` with a hash of `identity` before its suffix.

    If the name is not an image's and the image's `data` is given, the suffix is taken from that.
    """
    stem, suffix = posixpath.splitext(posixpath.basename(name))
    if data is not None and not is_image_by_name(name):
        stem, suffix = stem + suffix, suffix_of(data)
    return f"{_safe(stem)}-{tables.digest_of(identity)[:12]}{suffix}"


def _safe(name: str) -> str:
    return _UNSAFE.sub("_", name).encode()[:_LONGEST_BYTES].decode(errors="ignore")
