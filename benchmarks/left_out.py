"""Measures a method as if its constants had been chosen without the benchmark that it is measured on."""

import contextlib
import itertools
from unittest import mock

import numpy as np
from tabulate import tabulate


def candidates(grid):
    """Yield every combination of a grid, which maps a constant's dotted name to the values to try."""
    return (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))


@contextlib.contextmanager
def using(constants):
    with contextlib.ExitStack() as stack:
        for name, value in constants.items():
            stack.enter_context(mock.patch(f"gric_ray.detection.{name}", value))
        yield


def left_out(grid, measure, loss):
    """Return each benchmark's rows under the constants that did best on all the others.

    `measure()` gives rows that each name their `suite`, and `loss(rows)` is lower for better ones.
    """
    tried = []
    for constants in candidates(grid):
        with using(constants):
            tried.append((", ".join(map(str, constants.values())), list(measure())))
    chosen = []
    for suite in dict.fromkeys(row["suite"] for row in tried[0][1]):
        constants, rows = min(tried, key=lambda one: loss([row for row in one[1] if row["suite"] != suite]))
        chosen += [row | {"chosen": constants} for row in rows if row["suite"] == suite]
    print(f"Best on all: {min(tried, key=lambda one: loss(one[1]))[0]} for {', '.join(grid)}")
    return chosen


def mean(rows, column):
    return np.mean([row[column] for row in rows if column in row])


def show(title, rows):
    """Print rows as a Markdown table, with the mean of each column of figures."""
    figures = dict.fromkeys(column for row in rows for column, value in row.items() if isinstance(value, float))
    means = {"suite": "mean"} | {column: mean(rows, column) for column in figures}
    print(f"{title}\n\n{tabulate([*rows, means], 'keys', 'github', floatfmt='.1f')}\n", flush=True)
