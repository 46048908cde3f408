import numpy as np
import pytest

from gric_ray.detection.verdicts.review_order import DIMENSIONS, Examples, Projection
from tests.support.data import blobs

pytestmark = pytest.mark.parametrize("seed", range(4))


def points_and_scores(seed, count=120):
    features = blobs(count, seed).features
    return Projection.of(features, features[:0])(features), np.random.default_rng(seed).normal(size=count)


def decided(points, scores, is_stray):
    return Examples.of_trusted(points[:0], scores[:0]).with_decisions(points, scores, np.asarray(is_stray))


@pytest.mark.parametrize("width", [3, 300])
def test_points_have_unit_length_whatever_the_embeddings_length_and_width(seed, width):
    features = blobs(50, seed, d=width).features
    project = Projection.of(features[:30], features[30:])
    assert project(features).shape == (50, DIMENSIONS)
    assert np.linalg.norm(project(features), axis=1) == pytest.approx(1, abs=1e-5)
    assert project(7 * features) == pytest.approx(project(features), abs=1e-5)


def test_the_order_of_decisions_does_not_matter_and_none_change_nothing(seed):
    points, scores = points_and_scores(seed)
    is_stray, shuffled = scores > 0.5, np.random.default_rng(seed).permutation(40)
    one, other = (decided(points[rows], scores[rows], is_stray[rows]) for rows in (np.arange(40), shuffled))
    assert one.learned_scores(points, scores) == pytest.approx(other.learned_scores(points, scores), abs=1e-3)
    assert Examples.of_trusted(points[:0], scores[:0]).learned_scores(points, scores) == pytest.approx(scores)


def test_a_removal_raises_and_a_keep_lowers_the_most_similar_images_most(seed):
    points, scores = points_and_scores(seed)
    nearest_first = np.argsort(-points @ points[0])
    for is_stray, sign in ((True, 1), (False, -1)):
        change = decided(points[:1], scores[:1], [is_stray]).learned_scores(points, scores) - scores
        assert (sign * change).min() > 0
        assert np.diff(sign * change[nearest_first]).max() < 1e-4


def test_the_chance_of_a_stray_rises_with_the_score_and_with_the_removals(seed):
    (points, scores), tried = points_and_scores(seed, 30), np.linspace(-3, 12, 20)
    removed, kept = (decided(points, scores + 4, [is_stray] * 30).stray_chances(tried) for is_stray in (True, False))
    assert np.diff([removed, kept]).min() >= 0
    assert 0 <= kept.min() <= removed.max() <= 1
    assert decided(points, scores + 4, [True] * 30).stray_chances(np.array([20.0])) > 0.99
    assert kept.sum() < removed.sum()
