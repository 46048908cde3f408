"""Adapts a YOLO data set's label files and data.yaml to a copy."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from gric_ray.data.sources.side_files import SideFile
from gric_ray.data.sources.walk import file_info
from gric_ray.io import files
from gric_ray.results.export.same.source import SetSource, refuse_label

LABELS = SideFile(".txt", "images", "labels")

_SPLIT_KEYS = ("train", "val", "test")
_CLASS_NUMBER = re.compile(rb"(?m)^((?:\xef\xbb\xbf)?[ \t]*)(\d+(?:\.0*)?)(?=\s)")


def require_known_labels(source: SetSource) -> None:
    """Refuse a new label that the data set has no number for, or no box."""
    names = source.spec.layout.yolo_names or {}
    for item, label in source.relabelled:
        if item.label is None or not (label in names.values() or (label.isdecimal() and not names)):
            refuse_label(item, label, "it has no box" if item.label is None else "YOLO's names lack that class")


def relabel(boxes: bytes, names: Mapping[int, str], old: str | None, new: str) -> bytes:
    """Give a new class to the boxes of a label file that have the `old` one."""
    number = next((str(number) for number, name in names.items() if name == new), new).encode()

    def replaced(found: re.Match[bytes]) -> bytes:
        given = int(float(found[2]))
        return found[1] + number if names.get(given, str(given)) == old else found[0]

    return _CLASS_NUMBER.sub(replaced, boxes)


def relocated_yaml(source: SetSource, url: str) -> bytes:
    """Return a data.yaml that leads to the copy's images, however the original led to the source's."""
    original, root = _load(url), source.spec.root
    folder = posixpath.dirname(url)
    start = posixpath.normpath(posixpath.join(folder, str(original.get("path") or "")))

    def relative(path: Any) -> Any:
        if isinstance(path, list):
            return list(map(relative, path))
        if not (isinstance(path, str) and files.is_local(root)):
            return path
        full = posixpath.normpath(posixpath.join(start, path))
        return posixpath.relpath(full, folder) if full.startswith(f"{root}/") and file_info(full) else path

    # Without `path`, a trainer starts from the file's own folder.
    record = {key: relative(value) if key in _SPLIT_KEYS else value for key, value in original.items()}
    record = {key: value for key, value in record.items() if key not in ("path", "download")}
    return files.read(url) if record == original else _dump(record, source)


def yaml_of_splits(source: SetSource, url: str | None, parts: Iterable[str]) -> bytes:
    """Return a data.yaml for a copy with a part for each split."""
    others = {k: v for k, v in (_load(url) if url else {}).items() if k not in (*_SPLIT_KEYS, "path", "download")}
    return _dump({{"valid": "val", "validation": "val"}.get(part, part): part for part in parts} | others, source)


def _load(url: str) -> dict[str, Any]:
    return dict(yaml.safe_load(files.read(url)))


def _dump(record: dict[str, Any], source: SetSource) -> bytes:
    names = source.spec.layout.yolo_names  # as text, even a class called "no"
    return yaml.safe_dump(record | ({"names": names} if names else {}), allow_unicode=True, sort_keys=False).encode()
