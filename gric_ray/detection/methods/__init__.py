"""The detectors that `--detectors` can name, one to a file. To add one, see `base.Method`."""

from collections.abc import Sequence
from typing import cast

from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.methods.base import Method, PixelMethod
from gric_ray.detection.methods.gric import Gric as Gric
from gric_ray.detection.methods.masked import Masked
from gric_ray.detection.methods.mcm import Mcm as Mcm
from gric_ray.detection.methods.mcm import McmInformative as McmInformative
from gric_ray.detection.methods.patch_knn import PatchKnn as PatchKnn
from gric_ray.detection.methods.registry import find_classes, methods_by_name
from gric_ray.errors import InputError

METHODS = methods_by_name(find_classes())
DEFAULT = ("fused", "gric", "mcm", "mahalanobis")
MASKED = "+gm"  # the suffix that puts GRIC's mask in front of a detector


def method_of(name: str) -> type[Method]:
    """Look up a detector's class by its name, with or without the "+gm" suffix."""
    method = METHODS.get(name.removesuffix(MASKED))
    if method is None:
        raise InputError(f"unknown detector {name!r}; choose from all, {', '.join(METHODS)}")
    if name.endswith(MASKED) and not method.can_be_masked:
        raise InputError(f"{method.name} does not work with {MASKED}, which masks coordinates of the image embedding")
    return method


def needs_pixels(name: str) -> bool:
    """Tell whether a detector reads the images themselves, rather than their embeddings."""
    return Need.PIXELS in method_of(name).needs


def pixel_method_of(name: str) -> type[PixelMethod]:
    """Look up the class of a detector for which `needs_pixels` is true."""
    return cast(type[PixelMethod], method_of(name))


def is_used_by(need: Need, asked: Sequence[str]) -> bool:
    """Tell whether any requested detector requires an input, or would use it if it were available."""
    return any(need in method.needs | method.optional_needs for method in map(method_of, _expand(asked)))


def choose(asked: Sequence[str], met: set[Need]) -> tuple[list[str], list[str]]:
    """Select the detectors whose needs are met. Returns their names, and notes on those that were skipped.

    A detector that was requested by name, rather than by default or through "all", raises an error instead.
    """
    chosen: list[str] = []
    skipped: dict[Need, list[str]] = {}
    for name in _expand(asked):
        lacking = next((need for need in Need if need in method_of(name).needs - met), None)
        if lacking is None:
            chosen.append(name)
        elif name in asked:
            raise InputError(f"{name} needs {lacking.value}")
        else:
            skipped.setdefault(lacking, []).append(name)
    return chosen, [f"Skipped detectors that need {need.value}: {', '.join(names)}." for need, names in skipped.items()]


def fit_method(name: str, fit_inputs: FitInputs) -> Method:
    """Fit the named detector, behind GRIC's mask if the name ends in "+gm"."""
    method = method_of(name)
    return Masked.around(method, fit_inputs) if name.endswith(MASKED) else method.fit(fit_inputs)


def _expand(asked: Sequence[str]) -> list[str]:
    """Resolve "all" and the empty default to detector names, without repeats."""
    return list(dict.fromkeys(name for entry in asked or DEFAULT for name in (METHODS if entry == "all" else [entry])))
