"""The four benchmarks of ../shared, as stored SigLIP embeddings."""

import functools
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from gric_ray import Settings
from gric_ray.data.rows import l2_normalise
from gric_ray.data.vocabulary import wordnet
from gric_ray.data.vocabulary.wordnet import DATA
from gric_ray.detection.evaluation.metrics import separation
from gric_ray.detection.fitting.priors import Priors, text_head
from gric_ray.detection.training import fit_detector
from gric_ray.models.fit_setup import fit_setup_for_unknown_model
from tests.support import data

pytestmark = data.needs_shared

BENCHMARKS = ("cifar10", "digits", "grocery", "objects")
SIGLIP_LOGIT_SCALE = 117.33
rows = functools.cache(data.shared_rows)


def expected(suite):
    return json.loads((data.SHARED / "data/embeddings/expected.json").read_text())[suite]


@functools.cache
def priors(suite):
    prompts = np.load(data.SHARED / "data/embeddings" / suite / "prompts.npz")
    words = pq.read_table(next(DATA.glob("lexicon-*.parquet")))[:-1]["embedding"].combine_chunks()
    return Priors(
        labels=tuple(prompts["labels"]),
        head=text_head(l2_normalise(prompts["plain"]), SIGLIP_LOGIT_SCALE),
        plain=l2_normalise(prompts["plain"]),
        informative=l2_normalise(prompts["informative"]),
        lexicon=l2_normalise(words.flatten().to_numpy().reshape(len(words), -1)),
    )


def judge(detector, suite):
    names = ("id_test", *expected(suite)["sets"])
    inliers, *outliers = (detector.method_scores(rows(suite, name).features) for name in names)
    return {n: {m: separation(inliers[m], s[m]) for m in s} for n, s in zip(names[1:], outliers, strict=True)}


@pytest.mark.parametrize("suite", BENCHMARKS)
def test_k_the_mask_and_the_metrics_equal_the_reference(suite):
    wanted = expected(suite)
    settings = Settings(detectors=tuple(next(iter(wanted["sets"].values()))))
    detector = fit_detector(rows(suite, "fit"), priors(suite), settings, rows(suite, "id_test")).detector
    assert (detector.mask.k, detector.mask.coordinates.tolist()) == (wanted["k"], wanted["mask"])
    for name, methods in judge(detector, suite).items():
        for method, found in methods.items():
            assert {m: found[m] for m in ("auroc", "fpr95")} == pytest.approx(wanted["sets"][name][method], abs=2e-4)


def test_fused_halves_the_false_positives_of_mcm():
    detectors = {
        s: fit_detector(rows(s, "fit"), priors(s), Settings(detectors="fused,mcm")).detector for s in BENCHMARKS
    }
    pairs = [found for suite, detector in detectors.items() for found in judge(detector, suite).values()]
    fused, mcm = (np.array([[pair[name]["auroc"], pair[name]["fpr95"]] for pair in pairs]) for name in ("fused", "mcm"))
    assert len(pairs) == 6
    assert fused[:, 1].mean() <= mcm[:, 1].mean() / 2
    assert fused[:, 0].mean() >= 0.945
    assert (fused[:, 0] >= mcm[:, 0] - 0.015).all()


def test_only_embeddings_like_the_default_models_get_its_lexicon():
    features = rows("digits", "fit").features
    assert fit_setup_for_unknown_model(features, wordnet.lexicon(), Settings()).priors.lexicon.shape == (4000, 768)
    assert fit_setup_for_unknown_model(features[:, ::-1], wordnet.lexicon(), Settings()).priors.lexicon is None
