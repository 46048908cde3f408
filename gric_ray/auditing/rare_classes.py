"""Keeps the images of a rare class from being called strays just because few others are like them."""

import numpy as np

from gric_ray.data.rows import UNLABELLED, Array, Batch, classes_of, l2_normalise

# A class is rare with fewer images than this, and under half as many as the class of a typical image.
_RARE_BELOW = 20
_UNLIKE_SHARE = 0.02


def are_of_rare_class(labels: Array) -> Array:
    classes = classes_of(labels)[1]
    sizes, is_labelled = np.bincount(classes)[classes], labels != UNLABELLED
    typical = np.median(sizes[is_labelled]) if is_labelled.any() else 0
    return np.asarray(is_labelled & (sizes < min(_RARE_BELOW, typical / 2)))


def allowances(sample: Batch, is_rare: Array, stray_scores: Array) -> dict[int, float]:
    """Return, by id, how much to take off the `stray_scores` of the rare rows: the median score of their class.

    An image gets this only if it is as like some classmate as classmates usually are, or if it has none. So a stray
    that was filed under a rare class is still found.
    """
    rare, least = sample[is_rare], _low_cosine_of_classmates(sample[~is_rare & (sample.labels != UNLABELLED)])
    found = dict[int, float]()
    for label in set(rare.labels):
        members = np.flatnonzero(rare.labels == label)
        points = l2_normalise(rare.features[members])
        is_alike = (points @ points.T >= least) & ~np.eye(len(members), dtype=bool)
        if len(belonging := members[is_alike.any(axis=1) | (len(members) == 1)]):
            found |= dict.fromkeys(rare.ids[belonging].tolist(), max(float(np.median(stray_scores[belonging])), 0))
    return found


def _low_cosine_of_classmates(rows: Batch) -> float:
    """Return the cosine that nearly all pairs of images with one label reach."""
    rows = rows[np.argsort(classes_of(rows.labels)[1], kind="stable")]
    points, is_pair = l2_normalise(rows.features), rows.labels[1:] == rows.labels[:-1]
    return float(np.quantile((points[1:] * points[:-1]).sum(axis=1)[is_pair], _UNLIKE_SHARE))
