"""Finds pairs of duplicates among rows in memory: a vector search proposes them, and their thumbnails confirm them."""

import numpy as np

from gric_ray.auditing.image_registration import agreement
from gric_ray.data.decoding.image_stats import STATS_COLUMN, unpack_stats
from gric_ray.data.rows import Array, Batch, hash_vectors, row_norms
from gric_ray.detection.fitting.near_duplicates import NEIGHBOURS, are_copies, neighbourhood_radii
from gric_ray.detection.fitting.neighbours import nearest_others

# The keys of two rows, and their similarity, which is 1 only for exact copies.
LINK = np.dtype([("a", np.int64), ("b", np.int64), ("score", np.float32)])
MIN_AGREEMENT, CERTAIN_AGREEMENT = 0.88, 0.995
_MAX_MISMATCH_RATIO = 0.25
_LIKELY_COPY_RATIO = 0.45
_CANDIDATES, _PROBES = 3, 6
_MAX_INEXACT_SCORE = 0.9999


def without_equals(rows: Batch) -> tuple[Batch, Array]:
    """Drop exact copies. Returns the remaining rows, and a link from each dropped row to the one kept.

    Rows are compared by their file's digest, or by their vector if there are no image statistics.
    """
    hashes = hash_vectors(rows.features)
    if (image_stats := _stats(rows)) is not None:
        hashes = np.where(image_stats["width"] > 0, image_stats["digest"], hashes)
    _, firsts, places = np.unique(hashes, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[places] != np.arange(len(rows)))
    return rows[np.sort(firsts)], _links(rows, np.column_stack([repeats, firsts[places[repeats]]]), 1)


def links_among(rows: Batch, *, by_vectors_too: bool) -> Array:
    """Find duplicate pairs, as `LINK` records. The ids of `rows` must be their integer keys.

    With `by_vectors_too`, pairs that lack thumbnails are linked on their vectors alone.
    """
    rows, equal = without_equals(rows)
    if len(rows) < 2:
        return equal
    distances, others = nearest_others(rows.features, NEIGHBOURS, _PROBES)
    image_stats, found = _stats(rows), [equal]
    has_pixels = np.zeros(len(rows), bool) if image_stats is None else image_stats["width"] > 0
    both = has_pixels[:, None] & has_pixels[others]
    if image_stats is not None:
        proposed = both & np.isfinite(distances) & (np.arange(NEIGHBOURS) < _CANDIDATES)
        pairs = np.unique(np.sort(_pairs(proposed, others), axis=1), axis=0)
        pairs, scores = _confirm_by_pixels(image_stats, pairs[_alike_in_colour(image_stats["tint"][pairs])], others)
        found.append(_links(rows, pairs, np.minimum(scores, _MAX_INEXACT_SCORE)))
    if by_vectors_too:
        radii = neighbourhood_radii(distances, others, rows.labels)
        # The floor is for rows whose radius is about zero: a copy under another label, or one of many copies.
        radius = np.maximum(np.minimum(radii[:, None], radii[others]), np.median(radii) / 2)
        likely = ~both & are_copies(distances, radius, rows.features.shape[1], _LIKELY_COPY_RATIO)
        found.append(
            _links(rows, _pairs(likely, others), np.minimum(1 - distances[likely] ** 2 / 2, _MAX_INEXACT_SCORE))
        )
    return np.concatenate(found)


def _confirm_by_pixels(image_stats: Array, pairs: Array, others: Array) -> tuple[Array, Array]:
    """Keep the candidate pairs whose thumbnails agree, and return them with their scores.

    Where all pictures are much alike, such as digits or solar cells, a pair must also agree far better than its images
    do with their more distant neighbours.
    """
    scores, is_edit = agreement(image_stats["thumbnail"], pairs)
    is_close = scores >= np.where(is_edit, MIN_AGREEMENT, CERTAIN_AGREEMENT)
    pairs, scores = pairs[is_close], scores[is_close]
    uncertain, background = np.unique(pairs[scores < CERTAIN_AGREEMENT]), np.zeros(len(image_stats))
    for far in others[uncertain, -2:].T:
        theirs = agreement(image_stats["thumbnail"], np.column_stack([uncertain, far]))[0]
        background[uncertain] = np.maximum(background[uncertain], np.where(far == uncertain, 0, theirs))
    is_confirmed = (scores >= CERTAIN_AGREEMENT) | (
        1 - scores < _MAX_MISMATCH_RATIO * (1 - background[pairs].max(axis=1))
    )
    return pairs[is_confirmed], scores[is_confirmed]


def _alike_in_colour(tints: Array) -> Array:
    """Tell which pairs have compatible colours, given (pairs, 2, 2) tints.

    A copy may be paler or grey, but the same product in red and in blue makes two different pictures.
    """
    a, b = tints.astype(np.float64).swapaxes(0, 1)
    is_grey = np.minimum(row_norms(a), row_norms(b)) < 5
    return np.asarray(is_grey | ((a * b).sum(axis=1) > 0.7 * row_norms(a) * row_norms(b)))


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
