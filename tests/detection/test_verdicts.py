import numpy as np
import pytest
from scipy.stats import false_discovery_control

from gric_ray import Verdict
from gric_ray.detection.fitting.calibration import p_values
from gric_ray.detection.verdicts.false_discovery import PValueCounts, Rule


def day(seed, n, normal, strays=0, shift=0.0):
    random = np.random.default_rng(seed)
    scores = np.concatenate([random.normal(shift, size=normal), random.normal(3.5, size=strays)])
    return p_values(scores, np.sort(random.normal(size=n)))


def verdict(seed, n, *sizes, **options):
    tally = PValueCounts.of(day(seed, n, *sizes, **options))
    return Verdict.of(tally, n, flagged=tally.up_to(0.05), cut=0.05)


@pytest.mark.parametrize(("n", "m"), [(300, 150), (50, 30_000), (2000, 3000)])
def test_the_p_value_of_a_clean_set_is_uniform(n, m):
    p = np.array([verdict(seed, n, m).p_value for seed in range(400)])
    assert np.mean(p <= 0.01) <= 0.025
    assert 0.14 < np.mean(p <= 0.2) < 0.26


@pytest.mark.parametrize(("normal", "strays"), [(135, 15), (36_000, 4000)])
def test_strays_are_found_and_counted(normal, strays):
    found = [verdict(seed, 500, normal, strays) for seed in range(100)]
    assert np.mean([v.kind == "strays" for v in found]) > 0.9
    assert np.mean([v.strays_at_least > strays for v in found]) <= 0.05
    assert np.median([v.strays_at_least for v in found]) > strays / 3
    assert np.mean([v.strays_estimate for v in found]) == pytest.approx(strays, rel=0.15)
    assert np.mean([v.expected_false_flags for v in found]) == pytest.approx(0.05 * normal, rel=0.1)


def test_a_shift_of_the_whole_set_is_told_from_strays():
    assert np.mean([verdict(seed, 500, 300, shift=0.7).kind == "shift" for seed in range(50)]) > 0.9


@pytest.mark.parametrize(("n", "m"), [(1, 1), (1, 5), (500, 1)])
def test_the_smallest_sets_get_a_verdict(n, m):
    found = verdict(0, n, 0, m)
    assert (found.abnormal, 0 <= found.strays_at_least <= found.strays_estimate <= m) == (n == 500, True)


@pytest.mark.parametrize("seed", range(5))
def test_q_values_of_merged_pieces_equal_scipys(seed):
    p = day(seed, 200, 300, 40)
    tally = PValueCounts.of(p[:100]).merge(PValueCounts.of(p[100:]))
    np.testing.assert_allclose(tally.q_values(p), false_discovery_control(p))
    assert ((p <= Rule(0.05, 0.2).cut(tally)) == (tally.q_values(p) <= 0.2)).all()


def test_the_false_discovery_rate_holds():
    days = [day(seed, 300, 135, 15) for seed in range(500)]
    flags = np.array([p <= Rule(0.05, 0.2).cut(PValueCounts.of(p)) for p in days])
    assert np.mean(flags[:, :135].sum(axis=1) / np.maximum(flags.sum(axis=1), 1)) <= 0.2
    assert flags[:, 135:].mean() > 0.7
