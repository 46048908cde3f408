import subprocess
import sys

import numpy as np
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from gric_ray import InputError, OutlierDetector
from tests.support.data import blob_priors, blobs


@pytest.mark.filterwarnings("ignore:Nothing can be flagged")
@parametrize_with_checks([OutlierDetector(), OutlierDetector("mahalanobis", normalize=False)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_signs_and_identities():
    rows, text = blobs(300), blob_priors()
    estimator = OutlierDetector(prompts=text.plain, negative_prompts=text.lexicon).fit(rows.features, rows.labels)
    x = np.vstack([blobs(200, 1).features, blobs(50, 2, world=1).features])
    predicted = estimator.predict(x)
    assert (predicted[200:] == -1).all()
    assert (predicted[:200] == 1).mean() > 0.85
    np.testing.assert_array_equal(estimator.decision_function(x), estimator.score_samples(x) - estimator.offset_)
    np.testing.assert_array_equal(predicted == -1, estimator.p_values(x) <= 0.05)


def test_a_given_calibration_set_leaves_every_row_to_the_fit():
    assert OutlierDetector().fit(blobs(80).features, calibration=blobs(30, 1).features).detector_.fit_count == 80


def test_misuse_is_named():
    with pytest.warns(UserWarning, match="Nothing can be flagged"):
        OutlierDetector().fit(blobs(10).features)
    with pytest.raises(InputError, match="prompts have 3 dimensions"):
        OutlierDetector("mcm", prompts=np.eye(3)).fit(blobs(50).features)


def test_the_mathematics_imports_neither_ray_nor_a_model():
    program = (
        "import sys, numpy, gric_ray; gric_ray.OutlierDetector().fit(numpy.random.rand(99, 4));"
        "print([name for name in ('ray', 'torch', 'transformers') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
