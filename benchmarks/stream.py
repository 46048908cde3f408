"""Measures the sequential test behind a service's /status: its false alarms, its delay, and how soon an alarm ends.

A stream draws from a benchmark's images with replacement. "Exchangeable" streams draw the calibration scores and the
stream from one distribution instead, which is the case that the guarantee covers.
"""

import argparse
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks.suites import suites
from gric_ray.detection.fitting.calibration import p_values
from gric_ray.detection.verdicts.sequential import SequentialTest

NORMAL_IMAGES, STRAY_SHARE, PATIENCE = 5000, 0.1, 5000


def images_until(test, stream, *, abnormal=True):
    """Feed p-values to the test until it gives this verdict. Returns how many that took, or infinity."""
    for count, p in enumerate(stream, 1):
        test.add(p)
        if test.is_abnormal == abnormal:
            return count
    return np.inf


def exchangeable(calibration_images, streams, random):
    """Return the share of normal streams that ever raise an alarm."""
    alarms = 0
    for _ in range(streams):
        stream = p_values(random.random(NORMAL_IMAGES), np.sort(random.random(calibration_images)))
        alarms += np.isfinite(images_until(SequentialTest(calibration_images), stream))
    return alarms / streams


def one_stream(calibration_images, normal, strays, random):
    """Run normal images, then a mix until the alarm, 500 more of the mix, and normal ones until the alarm ends.

    Returns whether the normal images raised an alarm, the two delays, and the delay of a new test on the mix alone.
    """

    def mix(count):
        return np.where(random.random(count) < STRAY_SHARE, random.choice(strays, count), random.choice(normal, count))

    test, at_once = SequentialTest(calibration_images), images_until(SequentialTest(calibration_images), mix(PATIENCE))
    if np.isfinite(images_until(test, random.choice(normal, NORMAL_IMAGES))):
        return True, np.nan, np.nan, at_once
    if np.isinf(delay := images_until(test, mix(PATIENCE))):
        return False, delay, np.nan, at_once
    for p in mix(500):
        test.add(p)
    return False, delay, images_until(test, random.choice(normal, PATIENCE), abnormal=False), at_once


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("embeddings", type=Path)
    parser.add_argument("--streams", type=int, default=100)
    arguments, random, rows = parser.parse_args(), np.random.default_rng(0), []
    for n in (50, 500, 100_000):
        print(f"Exchangeable, {n} calibration images: {exchangeable(n, 4 * arguments.streams, random):.1%} alarm")
    for suite in suites(arguments.embeddings):
        detector = suite.fit()
        n = len(detector.calibration[detector.verdict])
        normal = detector.score(suite.normal["id_test"].features)["p_value"].to_numpy()
        for name, batch in suite.strays.items():
            strays = detector.score(batch.features)["p_value"].to_numpy()
            runs = [one_stream(n, normal, strays, random) for _ in range(arguments.streams)]
            alarms, delays, ends, at_once = np.array(runs).T
            rows.append(
                {
                    "pair": f"{suite.name}/{name}",
                    "calibration": n,
                    "normal flagged %": 100 * np.mean(normal <= 0.05),
                    "strays flagged %": 100 * np.mean(strays <= 0.05),
                    "false alarms %": 100 * alarms.mean(),
                    "caught %": 100 * np.isfinite(delays[alarms == 0]).mean(),
                    "median delay": np.nanquantile(delays, 0.5, method="lower"),
                    "90% within": np.nanquantile(delays, 0.9, method="higher"),
                    "median end": np.nanquantile(ends, 0.5, method="lower") if np.isfinite(ends).any() else np.nan,
                    "caught from the start %": 100 * np.isfinite(at_once).mean(),
                    "median delay from the start": np.quantile(at_once, 0.5, method="lower"),
                }
            )
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
