"""The four benchmarks of ../shared, as stored SigLIP embeddings."""

import functools
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from gric_ray import Settings
from gric_ray.encoders.briefing import brief_unrecorded
from gric_ray.evaluation.metrics import separation
from gric_ray.fitting.knowledge import Knowledge, text_head
from gric_ray.fitting.rows import unit
from gric_ray.training import fit_detector
from gric_ray.vocabulary import wordnet
from gric_ray.vocabulary.wordnet import DATA
from tests.support import data

pytestmark = data.needs_shared

BENCHMARKS = ("cifar10", "digits", "grocery", "objects")
SIGLIP_LOGIT_SCALE = 117.33
rows = functools.cache(data.shared_rows)


def expected(suite):
    return json.loads((data.SHARED / "data/embeddings/expected.json").read_text())[suite]


@functools.cache
def knowledge(suite):
    prompts = np.load(data.SHARED / "data/embeddings" / suite / "prompts.npz")
    words = pq.read_table(next(DATA.glob("lexicon-*.parquet")))[:-1]["embedding"].combine_chunks()
    return Knowledge(
        labels=tuple(prompts["labels"]),
        head=text_head(unit(prompts["plain"]), SIGLIP_LOGIT_SCALE),
        plain=unit(prompts["plain"]),
        informative=unit(prompts["informative"]),
        lexicon=unit(words.flatten().to_numpy().reshape(len(words), -1)),
    )


def judge(detector, suite):
    names = ("id_test", *expected(suite)["sets"])
    inliers, *outliers = (detector.method_scores(rows(suite, name).features) for name in names)
    return {n: {m: separation(inliers[m], s[m]) for m in s} for n, s in zip(names[1:], outliers, strict=True)}


@pytest.mark.parametrize("suite", BENCHMARKS)
def test_k_the_mask_and_the_metrics_equal_the_reference(suite):
    wanted = expected(suite)
    settings = Settings(detectors=tuple(next(iter(wanted["sets"].values()))))
    detector = fit_detector(rows(suite, "fit"), knowledge(suite), settings, rows(suite, "id_test")).detector
    assert (detector.mask.k, detector.mask.coordinates.tolist()) == (wanted["k"], wanted["mask"])
    for name, methods in judge(detector, suite).items():
        for method, found in methods.items():
            assert {m: found[m] for m in ("auroc", "fpr95")} == pytest.approx(wanted["sets"][name][method], abs=2e-4)


def test_fused_halves_the_false_positives_of_mcm():
    detectors = {
        s: fit_detector(rows(s, "fit"), knowledge(s), Settings(detectors="fused,mcm")).detector for s in BENCHMARKS
    }
    pairs = [found for suite, detector in detectors.items() for found in judge(detector, suite).values()]
    fused, mcm = (np.array([[pair[name]["auroc"], pair[name]["fpr95"]] for pair in pairs]) for name in ("fused", "mcm"))
    assert len(pairs) == 6
    assert fused[:, 1].mean() <= mcm[:, 1].mean() / 2
    assert fused[:, 0].mean() >= 0.945
    assert (fused[:, 0] >= mcm[:, 0] - 0.015).all()


def test_only_embeddings_like_the_default_models_get_its_lexicon():
    features = rows("digits", "fit").features
    assert brief_unrecorded(features, wordnet.lexicon(), Settings()).knowledge.lexicon.shape == (4000, 768)
    assert brief_unrecorded(features[:, ::-1], wordnet.lexicon(), Settings()).knowledge.lexicon is None
