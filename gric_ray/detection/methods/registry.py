"""Finds the detectors by importing every module of this folder, so that a new one needs no registration."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Iterable
from pathlib import Path

from gric_ray.detection.methods.base import Method

# The column order of `--detectors all`. Detectors that are not listed come after these, sorted by name.
_ORDER = (
    "fused gric mcm mcm_informative neglabel negative_words zoc word_knn msp maxlogit energy react bats dice "
    "dice_react vim gradnorm odin mos logitnorm mahalanobis mahalanobis_unit whitened_cosine class_cosine "
    "local_cosine knn centred_knn patch_knn pca pca_energy pca_react"
).split()


def find_classes() -> list[type]:
    """Return every class that a module of this folder defines: the methods and their helpers."""
    names = (found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = [importlib.import_module(f"{__package__}.{name}") for name in names]
    return [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
    ]


def methods_by_name(classes: Iterable[type]) -> dict[str, type[Method]]:
    """Map each detector name to its class. An inherited `name` does not count, so a subclass can stay internal."""
    methods: dict[str, type[Method]] = {}
    for cls in classes:
        if not issubclass(cls, Method) or "name" not in vars(cls):
            continue
        if not dataclasses.is_dataclass(cls):
            raise TypeError(f"the detector {cls.__name__} must be a dataclass, so that it can be saved")
        if (other := methods.setdefault(cls.name, cls)) is not cls:
            raise TypeError(f"the detectors {other.__name__} and {cls.__name__} are both named {cls.name!r}")
    return {name: methods[name] for name in (*_ORDER, *sorted(methods)) if name in methods}
