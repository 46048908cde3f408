"""Links between copies, among rows that fit in memory. Neighbours are proposed by vectors, and confirmed by pixels."""

import numpy as np

from gric_ray.auditing.alignment import agreement
from gric_ray.data.decoding.image_stats import STATS_COLUMN, unpack_stats
from gric_ray.data.rows import Array, Batch, hash_vectors, lengths
from gric_ray.detection.fitting.near_duplicates import NEIGHBOURS, are_copies, neighbourhood_radii
from gric_ray.detection.fitting.neighbours import nearest_others

LINK = np.dtype([("a", np.int64), ("b", np.int64), ("score", np.float32)])  # the keys of two rows; 1 if they are equal
LEAST_AGREEMENT, SURE_AGREEMENT = 0.88, 0.995
_STANDS_OUT = 0.25
_LIKELY = 0.45
_PROPOSED, _PROBES = 3, 6
_BELOW_ONE = 0.9999


def without_equals(rows: Batch) -> tuple[Batch, Array]:
    """One row for each distinct file, or without pixels each distinct vector; and links to it from the others."""
    numbers = hash_vectors(rows.features)
    if (image_stats := _stats(rows)) is not None:
        numbers = np.where(image_stats["width"] > 0, image_stats["digest"], numbers)
    _, firsts, places = np.unique(numbers, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[places] != np.arange(len(rows)))
    return rows[np.sort(firsts)], _links(rows, np.column_stack([repeats, firsts[places[repeats]]]), 1)


def links_among(rows: Batch, *, by_vectors_too: bool) -> Array:
    """The ids of `rows` are their keys. With `by_vectors_too`, rows that lack pixels are linked by their vectors."""
    rows, equal = without_equals(rows)
    if len(rows) < 2:
        return equal
    distances, others = nearest_others(rows.features, NEIGHBOURS, _PROBES)
    image_stats, found = _stats(rows), [equal]
    has_pixels = np.zeros(len(rows), bool) if image_stats is None else image_stats["width"] > 0
    both = has_pixels[:, None] & has_pixels[others]
    if image_stats is not None:
        proposed = both & np.isfinite(distances) & (np.arange(NEIGHBOURS) < _PROPOSED)
        pairs = np.unique(np.sort(_pairs(proposed, others), axis=1), axis=0)
        pairs, scores = _confirmed(image_stats, pairs[_alike_in_colour(image_stats["tint"][pairs])], others)
        found.append(_links(rows, pairs, np.minimum(scores, _BELOW_ONE)))
    if by_vectors_too:
        radii = neighbourhood_radii(distances, others, rows.labels)
        # A copy under another label has no radius, nor has one of many copies.
        reach = np.maximum(np.minimum(radii[:, None], radii[others]), np.median(radii) / 2)
        likely = ~both & are_copies(distances, reach, rows.features.shape[1], _LIKELY)
        found.append(_links(rows, _pairs(likely, others), np.minimum(1 - distances[likely] ** 2 / 2, _BELOW_ONE)))
    return np.concatenate(found)


def _confirmed(image_stats: Array, pairs: Array, others: Array) -> tuple[Array, Array]:
    """Where all pictures are much alike, as digits or solar cells are, a pair must agree far better than its rivals."""
    scores, is_edit = agreement(image_stats["thumbnail"], pairs)
    is_close = scores >= np.where(is_edit, LEAST_AGREEMENT, SURE_AGREEMENT)
    pairs, scores = pairs[is_close], scores[is_close]
    doubted, rivals = np.unique(pairs[scores < SURE_AGREEMENT]), np.zeros(len(image_stats))
    for far in others[doubted, -2:].T:
        theirs = agreement(image_stats["thumbnail"], np.column_stack([doubted, far]))[0]
        rivals[doubted] = np.maximum(rivals[doubted], np.where(far == doubted, 0, theirs))
    stands = (scores >= SURE_AGREEMENT) | (1 - scores < _STANDS_OUT * (1 - rivals[pairs].max(axis=1)))
    return pairs[stands], scores[stands]


def _alike_in_colour(tints: Array) -> Array:
    """(pairs, 2, 2). A copy may be paler, or grey; one product in red and in blue is two pictures."""
    a, b = tints.astype(np.float64).swapaxes(0, 1)
    is_grey = np.minimum(lengths(a), lengths(b)) < 5
    return np.asarray(is_grey | ((a * b).sum(axis=1) > 0.7 * lengths(a) * lengths(b)))


def _stats(rows: Batch) -> Array | None:
    if rows.columns is None or rows.columns[STATS_COLUMN].null_count == len(rows):
        return None
    return unpack_stats(rows.columns[STATS_COLUMN])


def _pairs(chosen: Array, others: Array) -> Array:
    return np.column_stack([np.nonzero(chosen)[0], others[chosen]])


def _links(rows: Batch, pairs: Array, scores: Array | float) -> Array:
    links = np.zeros(len(pairs), LINK)
    links["a"], links["b"], links["score"] = *rows.ids[pairs].T, scores
    return links
