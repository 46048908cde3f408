"""Saves and loads versioned JSON records, and frozen dataclasses as a record plus a safetensors file of arrays."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from gric_ray.errors import InputError
from gric_ray.io import files, tables

Arrays = dict[str, np.ndarray]

ARRAYS_FILE = re.compile(r"arrays-[0-9a-f]{16}\.safetensors")


def added_field(default: Any) -> Any:
    """Declare a dataclass field that older records lack.

    It is not stored while it has its default value, so the digests of those records do not change.
    """
    return dataclasses.field(default=default, metadata={"added": True})


def stored_name(what: type | dataclasses.Field[Any]) -> str:
    """Return the name under which a class or field is saved.

    A renamed class keeps its old name in `STORED_AS`, and a renamed field in its metadata, under "stored_as".
    """
    if isinstance(what, type):
        return str(vars(what).get("STORED_AS", what.__name__))
    return str(what.metadata.get("stored_as", what.name))


def stored_fields(value: Any) -> dict[str, Any]:
    """Return the fields of a dataclass that are saved, by their stored names."""
    return {
        stored_name(field): getattr(value, field.name)
        for field in dataclasses.fields(value)
        if not (field.metadata.get("added") and getattr(value, field.name) is field.default)
    }


def check_format(found: int, newest: int, url: str) -> None:
    """Refuse a file whose format version is newer than this release can read."""
    if found > newest:
        raise InputError(f"{url} has format {found}, which needs a newer gric-ray")


def read_json(url: str, newest: int) -> dict[str, Any] | None:
    """Read a JSON record whose format version is at most `newest`. Returns None if there is no file."""
    data = files.read_if_present(url)
    if data is None:
        return None
    try:
        record: dict[str, Any] = json.loads(data)
        check_format(record["format"], newest, url)
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{url} is damaged, or was not written by gric-ray") from error
    return record


def write_json(url: str, record: Mapping[str, Any], format_: int) -> None:
    """Write a JSON record, with its format version as the first key."""
    numbered = {"format": format_} | {key: value for key, value in record.items() if key != "format"}
    files.write(url, json.dumps(numbered, indent=1, allow_nan=False).encode())


def save(url: str, key: str, value: Any, facts: Mapping[str, Any], format_: int) -> None:
    """Save a dataclass under `key` in a JSON record that also holds `facts`, with its arrays in a file beside it.

    The arrays are written first and named by their hash, so a reader never pairs new JSON with old arrays.
    """
    folder, arrays = url.rpartition("/")[0], Arrays()
    structure = _encode(value, arrays)
    data = safetensors.numpy.save(arrays)
    read_json(url, format_)  # refuses a file that is not ours to replace
    name = _arrays_name(data)
    files.write(f"{folder}/{name}", data)
    write_json(url, {"arrays": name, **facts, key: structure}, format_)
    tables.remove_leftovers(folder)
    for old in filter(ARRAYS_FILE.fullmatch, files.sizes(folder).keys() - {name}):
        files.remove(f"{folder}/{old}")


def load(folder: str, record: Mapping[str, Any], key: str, types: Iterable[type]) -> Any:
    """Rebuild the dataclass that `save` stored under `key`. Only the given `types` can be instantiated."""
    data = files.read(f"{folder}/{record['arrays']}")
    if _arrays_name(data) != record["arrays"]:
        raise ValueError("its arrays do not match their checksum")
    return _decode(record[key], safetensors.numpy.load(data), {stored_name(cls): cls for cls in types})


def digest(value: Any) -> str:
    """Hash a dataclass, array or plain value by its contents."""
    return hashlib.sha256(json.dumps(_encode(value, {})).encode()).hexdigest()[:16]


def _arrays_name(data: bytes) -> str:
    return f"arrays-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"


def _encode(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, np.ndarray):
        # Keyed by content, so the head or whitening that several methods share is stored once.
        array = np.ascontiguousarray(value)
        key = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:16]
        arrays[key] = array
        return {"type": "array", "key": key}
    if dataclasses.is_dataclass(value):
        fields = {name: _encode(item, arrays) for name, item in stored_fields(value).items()}
        return {"type": stored_name(type(value)), **fields}
    if isinstance(value, dict):
        return {"type": "dict", "items": {key: _encode(item, arrays) for key, item in value.items()}}
    if isinstance(value, tuple):
        return [_encode(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _decode(value: Any, arrays: Arrays, types: Mapping[str, type]) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, arrays, types) for item in value)
    if not isinstance(value, dict):
        return value
    if value["type"] == "array":
        return arrays[value["key"]]
    if value["type"] == "dict":
        return {key: _decode(item, arrays, types) for key, item in value["items"].items()}
    cls = types[value["type"]]
    names = {stored_name(field): field.name for field in dataclasses.fields(cls)}
    return cls(**{names[name]: _decode(item, arrays, types) for name, item in value.items() if name != "type"})
