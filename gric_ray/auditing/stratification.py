"""Deals groups of images out to splits, so that each class is divided in the given shares as nearly as it can be.

Classes and splits are numbers here. Groups are dealt first, and then single images fill what each class still lacks.
"""

from collections.abc import Sequence

import numpy as np

from gric_ray.data.rows import Array

Group = Sequence[tuple[int, int]]  # each class that a group has, with its number of images

_ROUNDS = 4


class Balance:
    """The number of images of each class in each split so far, beside the number that each should get in the end.

    `counts` is (classes, splits), and starts with the images that may not move. For each class, `totals` counts all
    images, `singles` those that are free and in no group, and `groups` the free groups that have some of it.
    """

    def __init__(self, shares: Array, counts: Array, totals: Array, singles: Array, groups: Array) -> None:
        self.counts, self._targets = counts.copy(), totals[:, None] * shares
        self._totals, self._singles, self._left = totals, singles, singles + groups

    def place(self, group: Group) -> int:
        """Add a group to a split, and return that split.

        Of the splits where it fits, it goes to the one that is least full, so that every split gets its share of the
        groups. The last groups of a class go to splits that still have none of it.
        """
        main, costs = max(group, key=lambda member: member[1])[0], [[0.0, 0.0, 0.0] for _ in self._targets[0]]
        for class_, size in group:
            counts, targets = self.counts[class_].tolist(), self._targets[class_].tolist()
            is_scarce = class_ == main and self._left[class_] <= counts.count(0)
            for cost, count, target in zip(costs, counts, targets, strict=True):
                cost[0] += is_scarce and count > 0
                cost[1] += min(size, max(count + size - target - 0.5, 0))
                cost[2] += size * (count + size / 2) / target
        split = costs.index(min(costs))
        for class_, size in group:
            self.counts[class_, split] += size
            self._left[class_] -= 1
        return split

    def improve(self, groups: Sequence[Group], splits: Sequence[int]) -> list[int]:
        """Move or swap groups that were placed in `splits` while that evens out the classes. Returns their new splits.

        It holds a (groups, classes) array, so it suits a few hundred groups. That is where `place` alone falls short.
        """
        classes, width = sorted({class_ for group in groups for class_, _ in group}), self.counts.shape[1]
        # A swap with an empty group, of which each split has one, is a move.
        sizes, places = np.zeros((len(groups) + width, len(classes)), np.int64), np.array([*splits, *range(width)])
        for row, group in enumerate(groups):
            sizes[row, np.searchsorted(classes, [class_ for class_, _ in group])] = [size for _, size in group]
        counts, targets, singles = self.counts[classes].T, self._targets[classes].T, self._singles[classes]

        def error(some: Array, split: Array | int) -> Array:
            """Square each class's excess, and the part of its lack that its single images could not fill."""
            off = np.maximum(some - targets[split], targets[split] - some - singles) - 0.5
            return np.asarray(((np.maximum(off, 0) ** 2) / self._totals[classes] ** 1.5).sum(axis=-1))

        for row in [*range(len(groups))] * _ROUNDS:
            errors = error(counts, np.arange(width))
            if not errors.any():
                break
            own, change = places[row], sizes - sizes[row]
            here, there = counts[own] + change, counts[places] - change
            gains = errors[own] + errors[places] - error(here, own) - error(there, places)
            was_empty = (counts == 0).sum(axis=1)
            empties = (here == 0).sum(axis=1) + (there == 0).sum(axis=1) > was_empty[own] + was_empty[places]
            gains[empties | (places == own)] = 0
            if gains[other := gains.argmax()] > 1e-12:
                counts[own], counts[places[other]], places[row] = here[other], there[other], places[other]
                places[other] = own if other < len(groups) else places[other]
        self.counts[classes] = counts.T
        return list(places[: len(groups)].tolist())

    def deal_singles(self) -> Array:
        """Return how many of each class's single images go to each split, and add them to `counts`."""
        before, lack_overall = self.counts.copy(), np.zeros(self.counts.shape[1])
        for counts, targets, left in zip(self.counts, self._targets, self._singles.tolist(), strict=True):
            # Ties go to the split that earlier classes have left shortest, or small classes would all round one way.
            tie_break = 1e-6 * np.tanh(lack_overall / 100)
            empty = np.flatnonzero(counts == 0)
            first = empty[np.argsort(-(targets + tie_break)[empty], kind="stable")][:left]
            counts[first] += 1
            counts += _fill(targets - counts + tie_break, left - len(first))
            lack_overall += targets - counts
        return np.asarray(self.counts - before)


def _fill(lacks: Array, count: int) -> Array:
    """Hand out `count` items as if each went in turn to the split that then lacks most."""
    level = ((np.cumsum(np.sort(lacks)[::-1]) - count) / np.arange(1, len(lacks) + 1)).max()
    given = np.floor(np.maximum(lacks - level, 0)).astype(np.int64)
    for _ in range(count - given.sum()):
        given[(lacks - given).argmax()] += 1
    return np.asarray(given)
