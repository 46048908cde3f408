"""The four benchmarks of ../shared, as stored SigLIP embeddings."""

import functools
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from gric_ray import Settings
from gric_ray.evaluation.metrics import separation
from gric_ray.fitting.knowledge import Knowledge, text_head
from gric_ray.fitting.rows import unit
from gric_ray.training import fit_detector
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
    words = pq.read_table(next(DATA.glob("lexicon-*.parquet")))["embedding"].combine_chunks()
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
    pairs = {}
    for suite in BENCHMARKS:
        for seed in range(5):
            fit = fit_detector(rows(suite, "fit"), knowledge(suite), Settings(detectors="fused,mcm", seed=seed))
            for name, found in judge(fit.detector, suite).items():
                figures = found["fused"]["auroc"], found["fused"]["fpr95"], found["mcm"]["auroc"]
                pairs.setdefault(name, []).append(figures)
    auroc, fpr95, mcm_auroc = np.mean(list(pairs.values()), axis=1).T
    assert len(auroc) == 6
    assert auroc.mean() >= 0.935
    assert fpr95.mean() <= 0.27
    assert (auroc >= mcm_auroc - 0.01).all()
