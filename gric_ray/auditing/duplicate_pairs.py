"""Finds pairs of copies, and of shots of one scene, among rows in memory.

A vector search proposes the pairs, and their thumbnails confirm them.
"""

import numpy as np

from gric_ray.auditing.image_comparison import compare
from gric_ray.data.decoding.image_stats import STATS_COLUMN, unpack_stats
from gric_ray.data.rows import Array, Batch, classes_of, hash_vectors, row_norms
from gric_ray.detection.fitting.near_duplicates import NEIGHBOURS, are_copies, neighbourhood_radii
from gric_ray.detection.fitting.neighbours import nearest_others

# The keys of two rows, and their similarity: 1 only for exact copies, and SAME_SCENE for two that are not copies.
LINK = np.dtype([("a", np.int64), ("b", np.int64), ("score", np.float32)])
SAME_SCENE = 0.0
_MAX_INEXACT_SCORE = 0.9999
_CANDIDATES, _PROBES = 3, 6
# A pair's distance, as a share of that to the farthest neighbours. Without pixels, this alone decides.
_LIKELY_COPY_RATIO, _LIKELY_SCENE_RATIO, _SIGNATURE_RATIO = 0.45, 0.6, 0.9

_CERTAIN_CORRELATION = 0.995
# The mismatch (1 − correlation) that saving again may cause is this many grey levels over the contrast, within bounds.
_NOISE, _MISMATCH_BOUNDS = 0.08, (0.007, 0.08)
_MAX_MISMATCH_RATIO = 0.25
_MIN_TEXTURE_BESIDE_MARKS, _MIN_SCENE_TEXTURE = 0.12, 0.15
_MIN_CLASS_FOR_SET_UP, _SET_UP_PAIRS = 30, 7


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


def links_among(rows: Batch, *, are_embeddings: bool) -> Array:
    """Find the pairs, as `LINK` records. The ids of `rows` must be their integer keys.

    The rows' vectors are embeddings, or else the signatures of their thumbnails.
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
        if not are_embeddings:  # a signature matches only a picture with the same frame, and then stands out
            proposed &= distances <= _SIGNATURE_RATIO * distances[:, -1:]
        found.append(_links_by_pixels(rows, image_stats, _pairs(proposed, others), others[:, -2:]))
    if are_embeddings:
        found.append(_links_by_distance(rows, np.where(both, np.inf, distances), distances, others))
    return np.concatenate(found)


def _links_by_distance(rows: Batch, eligible: Array, distances: Array, others: Array) -> Array:
    """Link the rows whose `eligible` distance is small for their neighbourhood."""
    radii = neighbourhood_radii(distances, others, rows.labels)
    # The floor is for rows whose radius is about zero: a copy under another label, or one of many copies.
    radius = np.maximum(np.minimum(radii[:, None], radii[others]), np.median(radii) / 2)
    is_copy, is_linked = (
        are_copies(eligible, radius, rows.features.shape[1], ratio)
        for ratio in (_LIKELY_COPY_RATIO, _LIKELY_SCENE_RATIO)
    )
    cosines = np.clip(1 - distances[is_linked] ** 2 / 2, 1 - _MAX_INEXACT_SCORE, _MAX_INEXACT_SCORE)
    return _links(rows, _pairs(is_linked, others), np.where(is_copy[is_linked], cosines, SAME_SCENE))


def _links_by_pixels(rows: Batch, image_stats: Array, candidates: Array, far_neighbours: Array) -> Array:
    """Link the candidate pairs whose thumbnails show the same picture, or the same scene."""
    pairs, thumbnails = np.unique(np.sort(candidates, axis=1), axis=0), image_stats["thumbnail"]
    pairs = pairs[_alike_in_colour(image_stats["tint"][pairs])]
    found = compare(thumbnails, pairs)
    is_certain = found["is_edit"] & (found["correlation"] >= _CERTAIN_CORRELATION)
    is_copy = is_certain | _differ_as_copies_do(found)
    doubtful = np.flatnonzero(is_copy & ~is_certain)
    is_copy[doubtful] = _stand_out(thumbnails, pairs[doubtful], found["trimmed_correlation"][doubtful], far_neighbours)
    is_scene = ~is_copy & (found["texture"] >= _MIN_SCENE_TEXTURE)
    in_set_up = _texture_of_set_up(thumbnails, rows.labels, pairs[is_scene])
    is_scene[is_scene] = found["texture"][is_scene] >= _MIN_SCENE_TEXTURE + in_set_up
    scores = np.where(is_copy, np.minimum(found["correlation"], _MAX_INEXACT_SCORE), SAME_SCENE)
    return _links(rows, pairs[is_copy | is_scene], scores[is_copy | is_scene])


def _differ_as_copies_do(found: Array) -> Array:
    """Tell which compared pairs line up as an edit, and then differ by no more than noise, text and marks.

    Marks are overlooked only where the rest has texture, since a mark is all that tells an E from an F.
    """
    correlation = np.where(
        found["texture"] >= _MIN_TEXTURE_BESIDE_MARKS, found["trimmed_correlation"], found["correlation"]
    )
    allowed = np.clip(_NOISE / np.maximum(found["contrast"], 1e-3), *_MISMATCH_BOUNDS)
    return np.asarray(found["is_edit"] & (1 - correlation < allowed))


def _stand_out(thumbnails: Array, pairs: Array, correlations: Array, far_neighbours: Array) -> Array:
    """Tell which pairs agree far better than their images do with more distant neighbours.

    This matters where all pictures are much alike, such as digits or solar cells.
    """
    images, background = np.unique(pairs), np.zeros(len(thumbnails))
    for far in far_neighbours[images].T:
        theirs = compare(thumbnails, np.column_stack([images, far]))["trimmed_correlation"]
        # A neighbour that is itself a copy says nothing of how alike different pictures are.
        background[images] = np.maximum(background[images], np.where(theirs >= _CERTAIN_CORRELATION, 0, theirs))
    return np.asarray(1 - correlations < _MAX_MISMATCH_RATIO * (1 - background[pairs].max(axis=1)))


def _texture_of_set_up(thumbnails: Array, labels: Array, pairs: Array) -> Array:
    """Return, for each pair, how much texture any two images of its classes usually share.

    What most of a large class shares is the set-up, such as the view of a fixed camera, and does not make a scene.
    """
    names, classes = classes_of(labels)
    usual, random = np.zeros(len(names)), np.random.default_rng(0)
    for number in np.unique(classes[pairs]):
        if len(members := np.flatnonzero(classes == number)) >= _MIN_CLASS_FOR_SET_UP:
            drawn = random.choice(members, (_SET_UP_PAIRS, 2), replace=False)
            usual[number] = max(np.median(compare(thumbnails, drawn)["texture"]), 0)
    return np.asarray(usual[classes[pairs]].max(axis=1))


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
