"""Keeps the images of a rare class from being called strays just because few others are like them."""

import numpy as np

from gric_ray.data.rows import UNLABELLED, Array, Batch, classes_of
from gric_ray.detection.fitting.neighbours import nearest_others

# A class is rare with fewer images than this, and under half as many as the class of a typical image.
_RARE_BELOW = 20
_NEIGHBOURS = 3


def are_of_rare_class(labels: Array) -> Array:
    classes = classes_of(labels)[1]
    sizes, is_labelled = np.bincount(classes)[classes], labels != UNLABELLED
    typical = np.median(sizes[is_labelled]) if is_labelled.any() else 0
    return np.asarray(is_labelled & (sizes < min(_RARE_BELOW, typical / 2)))


def allowances(sample: Batch, is_rare: Array, stray_scores: Array) -> dict[int, float]:
    """Return, by id, how much to take off the `stray_scores` of the rare rows: the median score of their class.

    An image gets this only if a classmate is among its nearest neighbours, or if it has none. So a stray that was filed
    under a rare class is still found.
    """
    rare = np.flatnonzero(is_rare)
    labels, others = sample.labels[rare], nearest_others(sample.features, _NEIGHBOURS)[1][rare]
    has_classmate_near = ((sample.labels[others] == labels[:, None]) & (others != rare[:, None])).any(axis=1)
    found = dict[int, float]()
    for label in set(labels):
        members = labels == label
        if (belongs := members & (has_classmate_near | (members.sum() == 1))).any():
            usual = max(float(np.median(stray_scores[belongs])), 0)
            found |= dict.fromkeys(sample.ids[rare[belongs]].tolist(), usual)
    return found
