import numpy as np
import pytest

from gric_ray.detection.fitting.calibration import p_values
from gric_ray.detection.verdicts import sequential
from gric_ray.detection.verdicts.sequential import LEVEL, SequentialTest


def verdicts(test, calibration, scores):
    found = []
    for p in p_values(scores, calibration):
        test.add(p)
        found.append(test.is_abnormal)
    return np.array(found)


def mixed(random, shares):
    """Normal scores lie below 1, and those of strays above."""
    return random.random(len(shares)) + (random.random(len(shares)) < shares)


def test_the_risks_add_up_to_the_stated_level():
    assert pytest.approx(LEVEL) == sequential._LEARNED_RISK + sequential._FIXED_RISK + sequential._CALIBRATION_RISK


@pytest.mark.parametrize("n", [0, 1, 19, 300])
def test_normal_streams_seldom_raise_an_alarm_though_they_are_read_after_every_image(n):
    random = np.random.default_rng(n)
    alarms = [verdicts(SequentialTest(n), np.sort(random.random(n)), random.random(5000)).any() for _ in range(20)]
    assert np.mean(alarms) <= LEVEL


@pytest.mark.parametrize("seed", range(5))
def test_a_bet_is_fair_at_its_baseline(seed):
    random, bets = np.random.default_rng(seed), [sequential._Bets(1, 0.5) for _ in range(2)]
    share = random.uniform(0.02, 0.5, 1)
    for one, is_in_tail in zip(bets, (True, False), strict=True):
        one.settle(np.array([is_in_tail]), share, weight=0.1)
    assert share * bets[0].evidence + (1 - share) * bets[1].evidence == pytest.approx(0.1 * 0.5)


@pytest.mark.parametrize("seed", range(3))
def test_an_alarm_comes_with_the_strays_lasts_as_long_and_ends_after_them(seed):
    random, test = np.random.default_rng(seed), SequentialTest(500)
    calibration = np.sort(random.random(500))
    before, during, after = (verdicts(test, calibration, mixed(random, np.full(3000, share))) for share in (0, 0.1, 0))
    assert not before.any()
    assert during[200:].all()
    assert not after[800:].any()


def test_strays_that_grow_too_slowly_to_stand_out_are_caught_too():
    random = np.random.default_rng(0)
    calibration = np.sort(random.random(500))
    test = SequentialTest(500)
    test._learned._risk = 0
    assert verdicts(test, calibration, mixed(random, np.linspace(0, 0.12, 10_000)))[-500:].all()
