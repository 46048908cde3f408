"""A detector is one new file in `detection/methods/`, and nothing else needs an edit."""

import os
import pkgutil
import shutil
import subprocess
import sys
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import numpy as np
import pytest

import gric_ray
from gric_ray import Detector, InputError, Settings
from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.methods import METHODS, is_used_by, method_of, needs_pixels, pixel_method_of
from gric_ray.detection.methods.base import Method
from gric_ray.detection.methods.knn import Knn
from gric_ray.detection.methods.registry import methods_by_name
from gric_ray.detection.stored_types import stored_types
from gric_ray.models.fit_setup import build_fit_setup
from gric_ray.models.model import Model
from tests.support.data import ROOT, blobs

COLUMN_ORDER = """
    fused gric mcm mcm_informative neglabel negative_words zoc word_knn msp maxlogit energy react bats dice dice_react
    vim gradnorm odin mos logitnorm mahalanobis mahalanobis_unit whitened_cosine class_cosine local_cosine knn
    centred_knn patch_knn pca pca_energy pca_react
""".split()


def use_the_added_detector(folder):
    """Runs in a process that imports the copy of the package."""
    assert list(METHODS)[len(COLUMN_ORDER) :] == sorted({*METHODS, "a_distance", "patch_count"} - {*COLUMN_ORDER})
    preprocessing = Preprocessing(size=(8, 8), crop=(8, 8), resample=2, mean=(0, 0, 0), std=(1, 1, 1))
    spec = EncoderSpec(
        model="m", revision=None, fingerprint="f", has_text=True, dimensions=16, preprocessing=preprocessing
    )

    def fit(names, words):
        def encode(texts, rough=False):
            return np.random.default_rng(0).normal(size=(len(texts), 16)).astype(np.float32)

        settings = Settings(detectors=names)
        setup = build_fit_setup(Model(spec, 0, 100.0, None, (), True), [], words, set(), settings, encode)
        return setup.fit(blobs(60), settings).detector

    assert fit("a_distance", []).methods["a_distance"].words == 0
    detector, new = fit("a_distance", ["sky", "wall"]), -blobs(5, 1).features
    assert detector.methods["a_distance"].words == 2
    detector.save(folder)
    assert Detector.load(folder).score(new) == detector.score(new)
    assert all(detector.score(new)["is_ood"].to_pylist())
    assert needs_pixels("patch_count")
    for name in ("a_distance", "patch_count"):
        with pytest.raises(InputError, match=f"{name} does not work with"):
            method_of(f"{name}+gm")


def test_a_new_file_is_found_fitted_with_the_lexicon_saved_and_loaded(tmp_path):
    package = Path(gric_ray.__file__).parent
    shutil.copytree(package, tmp_path / "gric_ray", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(Path(__file__).with_name("added_detector.py"), tmp_path / "gric_ray/detection/methods")
    code = f"from {__name__} import use_the_added_detector; use_the_added_detector('saved')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)

    with pytest.raises(InputError, match="needs a newer gric-ray: 'Distance'"):  # this process lacks the class
        Detector.load(tmp_path / "saved")


def test_the_released_detectors_keep_their_column_order():
    assert list(METHODS)[: len(COLUMN_ORDER)] == COLUMN_ORDER


def test_the_lexicon_is_prepared_only_for_detectors_that_use_it():
    users = {name for name in COLUMN_ORDER if is_used_by(Need.LEXICON, [name])}
    assert users == {"fused", "neglabel", "negative_words", "word_knn", "zoc"}
    assert all(is_used_by(Need.LEXICON, asked) for asked in ([], ["all"], ["knn", "zoc+gm"]))


@pytest.mark.parametrize("name", list(filter(needs_pixels, METHODS)))
def test_a_pixel_method_names_a_runtime_that_exists(name):
    assert callable(pkgutil.resolve_name(pixel_method_of(name).runtime))


def test_mistakes_in_a_new_detector_are_reported():
    class SameName(Knn):
        name = "knn"

    class NoDataclass(Method):
        name = "new"

    @dataclass(frozen=True)
    class WithHelper:
        helper: make_dataclass("Head", [])

    with pytest.raises(TypeError, match="both named 'knn'"):
        methods_by_name([Knn, SameName])
    with pytest.raises(TypeError, match="must be a dataclass"):
        methods_by_name([NoDataclass])
    with pytest.raises(TypeError, match="both be saved as 'Head'"):
        stored_types([Detector, WithHelper])
