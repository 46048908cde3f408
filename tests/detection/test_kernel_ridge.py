"""Each shortcut of the shared regression must equal the regression solved from scratch."""

import numpy as np
import pytest

from gric_ray.data.rows import l2_normalise
from gric_ray.detection.fitting.kernel_ridge import FoldSums, KernelRidge, ScoreScale, kernel

pytestmark = pytest.mark.parametrize("seed", range(3))


def problem(seed, n=30):
    random = np.random.default_rng(seed)
    return l2_normalise(random.normal(size=(n, 6))), random.normal(size=n), random.uniform(0.3, 2)


def predicted_without(left_out, points, targets, penalty):
    kept = ~np.isin(np.arange(len(points)), left_out)
    matrix = kernel(points[kept], points[kept]) + penalty * np.eye(kept.sum())
    return kernel(points, points[kept]) @ np.linalg.solve(matrix, targets[kept])


def test_points_are_left_out_in_closed_form(seed):
    points, targets, penalty = given = problem(seed)
    ridge, rows = KernelRidge.on(points, penalty), np.arange(len(points))
    np.testing.assert_allclose(ridge.leave_one_out(targets), [predicted_without([r], *given)[r] for r in rows])
    neighbours = (rows[:, None] + [1, 7]) % len(rows)
    expected = [predicted_without([r, *neighbours[r]], *given)[r] for r in rows]
    np.testing.assert_allclose(ridge.leave_neighbours_out(targets, neighbours), expected)
    weights = ridge.without(rows < 8).weights(targets[8:])
    np.testing.assert_allclose(kernel(points, points[8:]) @ weights, predicted_without(rows[:8], *given))


def test_merged_sums_give_each_folds_regression_when_every_point_is_a_landmark(seed):
    points, targets, penalty = given = problem(seed)
    folds, similarities = np.arange(len(points)) % 3, kernel(points, points)
    first, second = (
        FoldSums.of(similarities[rows], np.tile(targets[rows, None], 3), folds[rows])
        for rows in (slice(10), slice(10, None))
    )
    found = similarities @ first.merge(second).weights(points, penalty)
    for fold in range(3):
        expected = predicted_without(np.flatnonzero(folds == fold), *given)
        np.testing.assert_allclose(found[:, fold], expected, atol=1e-4)


@pytest.mark.parametrize("transform", [np.exp, np.negative])
def test_raising_a_score_adds_standard_deviations(seed, transform):
    scores, steps = np.random.default_rng(seed).normal(size=(2, 50))
    scale = ScoreScale.of(scores := transform(scores))
    np.testing.assert_allclose(scale.standardised(scale.raised(scores, steps)), scale.standardised(scores) + steps)
