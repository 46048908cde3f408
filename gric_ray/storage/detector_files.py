"""A detector on disk: detector.json for its structure, and one safetensors file for its arrays."""

import dataclasses
import hashlib
import json
import os
import re
from typing import Any

import numpy as np
import safetensors.numpy

from gric_ray.detector import Detector, Labeller, Lexicon
from gric_ray.detectors import METHODS, Method
from gric_ray.detectors.mahalanobis import MahalanobisLog
from gric_ray.detectors.masked import Masked
from gric_ray.encoders.spec import EncoderSpec, Preprocessing
from gric_ray.errors import InputError, first_line
from gric_ray.fitting.knowledge import Head
from gric_ray.fitting.mask import Mask
from gric_ray.fitting.rows import Array
from gric_ray.storage import files, tables
from gric_ray.storage.output import read_json, write_json
from gric_ray.vocabulary.prompts import Prompt

# Loading builds these classes and no others.
_PARTS = (Detector, Labeller, Lexicon, EncoderSpec, Preprocessing, Head, Mask, Prompt, Masked, MahalanobisLog)
_TYPES: dict[str, type] = {cls.__name__: cls for cls in (*_PARTS, *METHODS.values())}
_ARRAYS = re.compile(r"arrays-[0-9a-f]{16}\.safetensors")
_ROUNDING = 1e-9  # of an array's largest entry; whitening magnifies the 1e-16 of the sums behind it


def save(detector: Detector, folder: str | os.PathLike[str]) -> None:
    """The arrays go first, under a name of their own, so a reader never pairs new JSON with old arrays."""
    root, (structure, arrays) = files.locate(folder), _serialise(detector)
    read_json(f"{root}/detector.json")  # refuses a file that is not ours to replace
    name = _arrays_name(arrays)
    files.write(f"{root}/{name}", arrays)
    mask = {"k": detector.mask.k, "mask": detector.mask.coordinates.tolist()}
    write_json(f"{root}/detector.json", {"arrays": name, **mask, "detector": structure})
    tables.remove_leftovers(root)
    for old in filter(_ARRAYS.fullmatch, files.sizes(root).keys() - {name}):
        files.remove(f"{root}/{old}")


def load(folder: str | os.PathLike[str]) -> Detector:
    given = files.locate(folder).removesuffix("/detector.json")
    for root in (given, f"{given}/detector"):
        if record := read_json(f"{root}/detector.json"):
            break
    else:
        raise InputError(f"no detector in {given}: it has no detector.json")
    try:
        arrays = files.read(f"{root}/{record['arrays']}")
        if _arrays_name(arrays) != record["arrays"]:
            raise ValueError("its arrays do not match their checksum")
        detector: Detector = _decode(record["detector"], safetensors.numpy.load(arrays))
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the detector in {root} is damaged, or needs a newer gric-ray: {first_line(error)}"
        ) from error
    return detector


def digest(detector: Detector | Method) -> str:
    """Equal for detectors that are equal."""
    return hashlib.sha256(json.dumps(_encode(detector, {})).encode()).hexdigest()[:16]


def stored_twin(detector: Detector, folder: str) -> Detector | None:
    """The detector in `folder`, if only rounding tells it from this one.

    The last digits of a fit depend on the cluster's size, the processor and the release.
    """
    try:
        stored = load(folder)
    except InputError:
        return None
    return stored if _alike(stored, detector) else None


def _alike(a: Any, b: Any, *, in_method: bool = False) -> bool:
    """Rounding can turn the eigenvectors in a method's matrices, so its calibration scores speak for those."""
    if isinstance(a, np.ndarray | float) and isinstance(b, np.ndarray | float):
        if np.shape(a) != np.shape(b):
            return False
        if in_method and np.ndim(a) > 1:
            return True
        difference = np.abs(np.subtract(a, b, dtype=np.float64)).max(initial=0)
        return bool(difference <= _ROUNDING * float(np.abs(a).max(initial=0)))
    if dataclasses.is_dataclass(a):
        fields = [tuple(getattr(value, field.name, None) for field in dataclasses.fields(a)) for value in (a, b)]
        return type(a) is type(b) and _alike(*fields, in_method=in_method or isinstance(a, Method))
    if isinstance(a, dict):
        return _alike(tuple(a.items()), tuple(b.items()))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(_alike(x, y, in_method=in_method) for x, y in zip(a, b, strict=True))
    return bool(a == b)


def _arrays_name(data: bytes) -> str:
    return f"arrays-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"


def _serialise(detector: Detector) -> tuple[Any, bytes]:
    arrays: dict[str, Array] = {}
    return _encode(detector, arrays), safetensors.numpy.save(arrays)


def _encode(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, np.ndarray):
        # Keyed by content, so the head or whitening that several methods share is stored once.
        array = np.ascontiguousarray(value)
        key = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:16]
        arrays[key] = array
        return {"type": "array", "key": key}
    if dataclasses.is_dataclass(value):
        fields = {field.name: _encode(getattr(value, field.name), arrays) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    if isinstance(value, dict):
        return {"type": "dict", "items": {key: _encode(item, arrays) for key, item in value.items()}}
    if isinstance(value, tuple):
        return [_encode(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _decode(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, arrays) for item in value)
    if not isinstance(value, dict):
        return value
    if value["type"] == "array":
        return arrays[value["key"]]
    if value["type"] == "dict":
        return {key: _decode(item, arrays) for key, item in value["items"].items()}
    return _TYPES[value["type"]](**{name: _decode(item, arrays) for name, item in value.items() if name != "type"})
