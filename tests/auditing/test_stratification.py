"""Properties of the arithmetic behind `split`, on many seeded collections."""

import numpy as np
import pytest

from gric_ray.auditing.stratification import Balance

SHARES = [np.array(shares) for shares in ([0.8, 0.1, 0.1], [0.2] * 5, [0.6, 0.4])]


def dealt(sizes, shares, fixed=None):
    """Deal units, given as a (units, classes) array of counts. Returns the (classes, splits) counts."""
    fixed = np.zeros((sizes.shape[1], len(shares)), int) if fixed is None else fixed
    large, singles = sizes[sizes.sum(axis=1) > 1], sizes[sizes.sum(axis=1) == 1].sum(axis=0)
    large = large[np.argsort(-large.sum(axis=1))]
    balance = Balance(shares, fixed, sizes.sum(axis=0) + fixed.sum(axis=1), singles, (large > 0).sum(axis=0))
    groups = [[(class_, size) for class_, size in enumerate(row) if size] for row in large.tolist()]
    splits = balance.improve(groups, [balance.place(group) for group in groups])
    counts = fixed + large.T @ np.eye(len(shares), dtype=int)[splits] + balance.deal_singles()
    assert (counts == balance.counts).all()
    assert (counts.sum(axis=1) == sizes.sum(axis=0) + fixed.sum(axis=1)).all()
    assert (counts >= fixed).all()
    return counts


def alone(totals):
    return np.repeat(np.eye(len(totals), dtype=int), totals, axis=0)


@pytest.mark.parametrize("shares", SHARES, ids=len)
def test_single_images_miss_the_shares_by_less_than_one_and_reach_every_split(shares):
    totals = np.arange(1, 80)
    counts = dealt(alone(totals), shares)
    assert ((counts > 0).sum(axis=1) == np.minimum(totals, len(shares))).all()
    assert np.abs(counts - totals[:, None] * shares)[totals >= 10].max() < 1


def test_small_classes_do_not_all_round_towards_one_fold():
    assert np.ptp(dealt(alone([7] * 50), SHARES[1]).sum(axis=0)) <= 1


@pytest.mark.parametrize("shares", SHARES, ids=len)
def test_patients_with_images_of_several_classes_leave_each_class_within_three_points(shares):
    for random in map(np.random.default_rng, range(20)):
        sizes = np.zeros((60, 3), int)
        np.add.at(sizes, (random.integers(60, size=356), random.choice(3, 356, p=[0.55, 0.28, 0.17])), 1)
        assert np.abs(dealt(sizes, shares) / sizes.sum(axis=0)[:, None] - shares).max() < 0.03


def test_every_split_gets_groups_and_not_only_single_images():
    balance = Balance(SHARES[0], np.zeros((1, 3), int), np.array([1000]), np.array([800]), np.array([100]))
    assert np.bincount([balance.place([(0, 2)]) for _ in range(100)]).tolist() == [80, 10, 10]


def test_a_class_of_three_groups_reaches_three_splits():
    assert sorted(dealt(np.array([[30], [8], [5]]), SHARES[0])[0]) == [5, 8, 30]


def test_new_images_fill_what_the_earlier_ones_left_short():
    assert dealt(alone([20]), SHARES[0], np.array([[60, 20, 0]])).tolist() == [[75, 20, 5]]
