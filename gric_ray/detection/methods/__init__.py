"""The detectors by name. A new one is a file in this folder and a line in `METHODS`."""

from collections.abc import Sequence
from typing import cast

from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.methods.base import Method, PixelMethod
from gric_ray.detection.methods.bats import Bats
from gric_ray.detection.methods.centred_knn import CentredKnn
from gric_ray.detection.methods.class_cosine import ClassCosine
from gric_ray.detection.methods.dice import Dice, DiceReact
from gric_ray.detection.methods.energy import Energy
from gric_ray.detection.methods.fused import Fused
from gric_ray.detection.methods.gradnorm import GradNorm
from gric_ray.detection.methods.gric import Gric
from gric_ray.detection.methods.knn import Knn
from gric_ray.detection.methods.local_cosine import LocalCosine
from gric_ray.detection.methods.logitnorm import LogitNorm
from gric_ray.detection.methods.mahalanobis import Mahalanobis, MahalanobisUnit
from gric_ray.detection.methods.masked import Masked
from gric_ray.detection.methods.maxlogit import MaxLogit
from gric_ray.detection.methods.mcm import Mcm, McmInformative
from gric_ray.detection.methods.mos import Mos
from gric_ray.detection.methods.msp import Msp
from gric_ray.detection.methods.negative_words import NegativeWords
from gric_ray.detection.methods.neglabel import NegLabel
from gric_ray.detection.methods.odin import Odin
from gric_ray.detection.methods.patch_knn import PatchKnn
from gric_ray.detection.methods.pca import Pca
from gric_ray.detection.methods.pca_fusion import PcaEnergy, PcaReact
from gric_ray.detection.methods.react import React
from gric_ray.detection.methods.vim import Vim
from gric_ray.detection.methods.whitened_cosine import WhitenedCosine
from gric_ray.detection.methods.word_knn import WordKnn
from gric_ray.detection.methods.zoc import Zoc
from gric_ray.errors import InputError

METHODS: dict[str, type[Method]] = {
    "fused": Fused,
    "gric": Gric,
    "mcm": Mcm,
    "mcm_informative": McmInformative,
    "neglabel": NegLabel,
    "negative_words": NegativeWords,
    "zoc": Zoc,
    "word_knn": WordKnn,
    "msp": Msp,
    "maxlogit": MaxLogit,
    "energy": Energy,
    "react": React,
    "bats": Bats,
    "dice": Dice,
    "dice_react": DiceReact,
    "vim": Vim,
    "gradnorm": GradNorm,
    "odin": Odin,
    "mos": Mos,
    "logitnorm": LogitNorm,
    "mahalanobis": Mahalanobis,
    "mahalanobis_unit": MahalanobisUnit,
    "whitened_cosine": WhitenedCosine,
    "class_cosine": ClassCosine,
    "local_cosine": LocalCosine,
    "knn": Knn,
    "centred_knn": CentredKnn,
    "patch_knn": PatchKnn,
    "pca": Pca,
    "pca_energy": PcaEnergy,
    "pca_react": PcaReact,
}
DEFAULT = ("fused", "gric", "mcm", "mahalanobis")
MASKED = "+gm"


def method_of(name: str) -> type[Method]:
    if name.removesuffix(MASKED) not in METHODS:
        raise InputError(f"unknown detector {name!r}; choose from all, {', '.join(METHODS)}")
    if name == f"patch_knn{MASKED}":
        raise InputError("the mask is of an embedding's coordinates, and patch_knn uses patches")
    return METHODS[name.removesuffix(MASKED)]


def needs_pixels(name: str) -> bool:
    return Need.PIXELS in method_of(name).needs


def pixel_method_of(name: str) -> type[PixelMethod]:
    return cast(type[PixelMethod], method_of(name))


def choose(asked: Sequence[str], met: set[Need]) -> tuple[list[str], list[str]]:
    """The detectors to fit, and notes on those left out. One that was asked for by name is never left out."""
    names = [name for entry in asked or DEFAULT for name in (METHODS if entry == "all" else [entry])]
    chosen: list[str] = []
    left_out: dict[Need, list[str]] = {}
    for name in dict.fromkeys(names):
        lacking = next((need for need in Need if need in method_of(name).needs - met), None)
        if lacking is None:
            chosen.append(name)
        elif name in asked:
            raise InputError(f"{name} needs {lacking.value}")
        else:
            left_out.setdefault(lacking, []).append(name)
    return chosen, [f"Left out for want of {need.value}: {', '.join(names)}." for need, names in left_out.items()]


def fit_method(name: str, fit_inputs: FitInputs) -> Method:
    method = method_of(name)
    return Masked.around(method, fit_inputs) if name.endswith(MASKED) else method.fit(fit_inputs)
