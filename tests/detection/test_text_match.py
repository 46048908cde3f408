from dataclasses import replace

import numpy as np
import pytest

from gric_ray import Settings
from gric_ray.data.rows import l2_normalise
from gric_ray.detection.evaluation.metrics import separation
from gric_ray.detection.fitting.priors import Priors
from gric_ray.detection.training import fit_detector
from tests.detection.test_reference_figures import priors, rows
from tests.support import data

pytestmark = data.needs_shared


def auroc_and_notes(suite, strays, given):
    fit = fit_detector(rows(suite, "fit"), given, Settings(detectors="fused"))
    scores = (fit.detector.method_scores(rows(suite, name).features)["fused"] for name in ("id_test", strays))
    return separation(*scores)["auroc"], " ".join(fit.notes)


@pytest.mark.parametrize(("suite", "strays"), [("waste", "other_waste"), ("objects", "other_objects")])
def test_bad_names_are_set_aside_and_cost_nothing(suite, strays):
    own = priors(suite)
    labels_only, _ = auroc_and_notes(suite, strays, Priors(lexicon=own.lexicon))
    words = l2_normalise(own.lexicon[-len(own.labels) :])
    for texts in (np.roll(own.plain, 1, axis=0), words):
        auroc, notes = auroc_and_notes(suite, strays, replace(own, plain=texts, informative=texts))
        assert auroc == pytest.approx(labels_only)
        assert "The class names were set aside" in notes


def test_good_names_are_kept():
    auroc, notes = auroc_and_notes("objects", "other_objects", priors("objects"))
    assert auroc > 0.9
    assert "set aside" not in notes
