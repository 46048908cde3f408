import functools

import numpy as np
import pytest
from sklearn.covariance import OAS

from gric_ray import InputError
from gric_ray.data.rows import Batch
from gric_ray.detection.fitting import folds
from gric_ray.detection.fitting.mask import Mask
from gric_ray.detection.fitting.statistics import Statistics
from tests.support.data import blobs


def statistics(batch):
    return Statistics.of(batch.features, batch.labels)


def assert_equal_to_numpy(found, batch):
    x, labels = batch.features.astype(np.float64), sorted(set(batch.labels))
    assert (found.count, found.labels.tolist()) == (len(x), labels)
    np.testing.assert_allclose(found.mean, x.mean(axis=0), atol=1e-12)
    np.testing.assert_allclose(found.covariance, np.cov(x.T, bias=True), atol=1e-11)
    np.testing.assert_allclose(found.correlation, np.corrcoef(x.T), atol=1e-11)
    np.testing.assert_allclose(found.class_means, [x[batch.labels == c].mean(axis=0) for c in labels], atol=1e-12)
    assert found.class_counts.tolist() == [np.sum(batch.labels == c) for c in labels]


@pytest.mark.parametrize("seed", range(20))
def test_any_split_and_order_equals_numpy(seed):
    random, rows = np.random.default_rng(seed), blobs(200, seed, classes=9)
    pieces = np.split(random.permutation(200), np.sort(random.integers(0, 201, random.integers(1, 30))))
    partials = [statistics(rows[piece]) for piece in pieces]
    while len(partials) > 1:
        a, b = (partials.pop(random.integers(len(partials))) for _ in range(2))
        partials.append(a.merge(b))
    assert_equal_to_numpy(partials[0], rows)


def test_a_large_offset_costs_no_precision():
    x = np.random.default_rng(0).normal(size=(1000, 3))
    merged = functools.reduce(Statistics.merge, (statistics(Batch.of(part + 1e8)) for part in np.split(x, 50)))
    np.testing.assert_allclose(merged.covariance, np.cov(x.T, bias=True), atol=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_without_undoes_merge_even_for_a_whole_class(seed):
    rows = blobs(120, seed)
    gone = (rows.labels == "c0") | (np.arange(120) < 20)
    assert_equal_to_numpy(statistics(rows).without(statistics(rows[gone])), rows[~gone])


@pytest.mark.parametrize("n", [12, 300])
def test_whitening_is_scikit_learns_oas(n):
    rows = blobs(n)
    found = statistics(rows)
    residuals = rows.features - found.class_means[np.searchsorted(found.labels, rows.labels.astype(str))]
    expected = OAS(assume_centered=True).fit(residuals).precision_
    np.testing.assert_allclose(found.whitening @ found.whitening.T, expected, atol=1e-9)


def test_a_constant_coordinate_is_never_masked():
    rows = blobs(100)
    rows.features[:, 3], rows.features[:, 5] = 0.1, 0
    mask = Mask.fit(statistics(rows[:37]).merge(statistics(rows[37:])), k=14)
    assert set(range(16)) - set(mask.coordinates) == {3, 5}
    assert mask.spectrum.sum() == pytest.approx(1)


def test_the_mask_follows_the_coordinates_and_ignores_their_scale():
    rows, order = blobs(300), np.random.default_rng(0).permutation(16)
    moved = rows.with_features((rows.features * np.arange(1, 17))[:, order])
    assert (
        sorted(order[Mask.fit(statistics(moved), k=5).coordinates])
        == Mask.fit(statistics(rows), k=5).coordinates.tolist()
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_mask_of_very_few_images_ignores_their_order(seed):
    rows = blobs(10, seed, d=64)
    masks = [Mask.fit(statistics(some)).coordinates.tolist() for some in (rows, rows[::-1])]
    assert masks == [list(range(10))] * 2


def test_k_must_leave_a_coordinate():
    with pytest.raises(InputError, match="k must be from 0 to 15"):
        Mask.fit(statistics(blobs(50)), k=16)


def test_a_set_past_the_pool_is_fitted_whole_whatever_its_order_and_copies(monkeypatch):
    monkeypatch.setattr(folds, "POOL_ROWS", 50)
    rows = blobs(5000)
    plans = [folds.Split.plan(some, lambda h: h, seed=0, grouping=None, calibrates=True) for some in (rows, rows[::-1])]
    assert len(plans[0][0].pool) == 50
    assert list(plans[0][0].pool.ids) == list(plans[1][0].pool.ids)
    assert_equal_to_numpy(plans[0][1], rows)
    repeated = Batch.concatenate([rows, *[plans[0][0].pool] * 100])
    assert_equal_to_numpy(folds.Split.plan(repeated, lambda h: h, seed=0, grouping=None, calibrates=True)[1], rows)


@pytest.mark.parametrize("seed", range(3))
def test_the_thin_decomposition_equals_the_full_one(seed):
    rows = blobs(30, seed, d=64)
    thin, full = statistics(rows), statistics(rows[:11]).merge(statistics(rows[11:]))
    assert (thin.within_class_axes.vectors.shape, full.within_class_axes.vectors.shape) == ((64, 26), (64, 64))
    np.testing.assert_allclose(thin.whitening, full.whitening, atol=1e-9)
    np.testing.assert_allclose(thin.correlation_axes.values, full.correlation_axes.values, atol=1e-9)
    assert Mask.fit(thin, k=5).coordinates.tolist() == Mask.fit(full, k=5).coordinates.tolist()
    rests = [some.axes_about(np.ones(64)).after(15) for some in (thin, full)]
    np.testing.assert_allclose(*(rest @ rest.T for rest in rests), atol=1e-8)
