"""Measures how well two thumbnails agree once they are lined up, to tell copies and shots of one scene from others."""

import numpy as np
from scipy.fft import dctn

from gric_ray.auditing.image_registration import PIXEL, Alignment, blurred, coarse_alignment, refined
from gric_ray.data.rows import Array

COMPARISON = np.dtype(
    [
        ("correlation", np.float32),  # of the fine detail, where the pictures overlap
        ("trimmed_correlation", np.float32),  # the same without the places that differ most, such as text or marks
        ("contrast", np.float32),  # the usual strength of that detail, in grey levels
        ("texture", np.float32),  # how much of the picture has matching texture: 0 for none, and at most about 0.5
        ("is_edit", bool),  # whether they line up as a crop, resize or tilt would; a camera that moved does not
    ]
)
_MIN_COARSE_STRENGTH = 0.33
_MARKED_SHARE = 0.15
_MIN_EDIT_OVERLAP = 0.6
_SKEW_TOLERANCE, _CENTRE_TOLERANCE = 0.25 * PIXEL, 0.12 * PIXEL
_EDGE = 2  # the pixels along a picture's edge are spoiled by the filters
_PAIRS_PER_BATCH, _THUMBNAILS_PER_BATCH = 16, 256
_FREQUENCIES = 10


def signatures(thumbnails: Array) -> Array:
    """Compute a DCT descriptor of each thumbnail, to search for copies that the embeddings miss.

    It is invariant to quarter turns, mirroring and brightness.
    """
    batches = np.array_split(thumbnails, 1 + len(thumbnails) // _THUMBNAILS_PER_BATCH)
    spectra = (dctn(some.astype(np.float32), axes=(1, 2))[:, :_FREQUENCIES, :_FREQUENCIES] for some in batches)
    sizes = np.concatenate([np.abs(some) for some in spectra])
    weighted = (sizes + sizes.swapaxes(1, 2)) * np.hypot(*np.ogrid[:_FREQUENCIES, :_FREQUENCIES])
    return np.asarray(weighted[:, *np.triu_indices(_FREQUENCIES)] + 1e-3, np.float32)


def compare(thumbnails: Array, pairs: Array) -> Array:
    """Line up each of the (n, 2) pairs of thumbnails, and return `COMPARISON` records. Unrelated pictures get zeros."""
    found = np.zeros(len(pairs), COMPARISON)
    for at in range(0, len(pairs), _PAIRS_PER_BATCH):
        strengths, start = coarse_alignment(*thumbnails[pairs[at : at + _PAIRS_PER_BATCH].T].astype(np.float32))
        if len(close := np.flatnonzero(strengths > _MIN_COARSE_STRENGTH)):
            found[at + close] = _measure(refined(start[close]))
    return found


def _measure(alignment: Alignment) -> Array:
    warped, depth = alignment.warped()
    shared = np.zeros(depth.shape, bool)
    shared[:, _EDGE:-_EDGE, _EDGE:-_EDGE] = depth[:, _EDGE:-_EDGE, _EDGE:-_EDGE] >= _EDGE
    details = _equally_sharp(_fine_detail(warped), _fine_detail(alignment.part), shared)
    contrasts = [np.sqrt(blurred(detail**2, 3.0)) for detail in details]
    a, b = (shared * detail / (contrast + 1) for detail, contrast in zip(details, contrasts, strict=True))
    found = np.zeros(len(a), COMPARISON)
    found["correlation"] = _correlation(a, b)
    is_unmarked = _is_unmarked(blurred((a - b) ** 2, 1.5), shared)
    found["trimmed_correlation"] = _correlation(a * is_unmarked, b * is_unmarked)
    found["contrast"] = np.minimum(*contrasts).mean(axis=(1, 2))
    found["texture"] = (_shared_texture(a, b) * shared).mean(axis=(1, 2))
    is_upright = np.abs(alignment.maps[:, [0, 1], [1, 0]]).max(axis=1) < _SKEW_TOLERANCE
    is_centred = np.abs(alignment.maps[:, :, 2]).max(axis=1) < _CENTRE_TOLERANCE
    found["is_edit"] = (is_upright | is_centred) & ((depth >= 0).mean(axis=(1, 2)) > _MIN_EDIT_OVERLAP)
    return found


def _fine_detail(images: Array) -> Array:
    smooth = blurred(images, 0.6)
    return np.asarray(smooth - blurred(smooth, 2.0))


def _equally_sharp(a: Array, b: Array, shared: Array) -> tuple[Array, Array]:
    """Blur or sharpen `b` by the amount that best matches `a`, since resizing and resampling soften a picture."""
    finest = b - blurred(b, 0.8)
    terms = np.stack([b, finest], axis=1).reshape(len(b), 2, -1)
    weighted = terms * (shared / (blurred(b**2, 3.0) + 1)).reshape(len(b), 1, -1)
    normal = weighted @ terms.swapaxes(1, 2) + np.eye(2, dtype=np.float32)
    gain, sharpening = np.linalg.solve(normal, weighted @ a.reshape(len(a), -1, 1))[..., 0].T
    return a, b + finest * (sharpening / np.maximum(gain, 0.1)).clip(-1, 1)[:, None, None]


def _correlation(a: Array, b: Array) -> Array:
    return np.asarray((a * b).sum(axis=(1, 2)) / np.sqrt((a * a).sum(axis=(1, 2)) * (b * b).sum(axis=(1, 2)) + 1))


def _is_unmarked(differences: Array, shared: Array) -> Array:
    """Select the shared pixels, less the `_MARKED_SHARE` of them that differ most."""
    ordered = np.sort(np.where(shared, differences, np.inf).reshape(len(shared), -1), axis=1)
    limits = ordered[np.arange(len(shared)), (shared.sum(axis=(1, 2)) * (1 - _MARKED_SHARE)).astype(int)]
    return np.asarray(differences <= limits[:, None, None])


def _shared_texture(a: Array, b: Array) -> Array:
    """Measure, at each pixel, how well the slopes of two pictures agree in the direction where they agree least.

    This is the smaller eigenvalue of their joint structure tensor. Lines and outlines score nothing, so two bottles of
    one shape do not match; only the same texture does.
    """
    (ay, ax), (by, bx) = np.gradient(a, axis=(1, 2)), np.gradient(b, axis=(1, 2))
    products = np.stack([ay * by, ax * bx, ay * bx + ax * by, (ax**2 + ay**2 + bx**2 + by**2) / 2])
    yy, xx, mixed, energy = blurred(products, 2.0)
    return np.asarray((yy + xx - np.hypot(yy - xx, mixed)) / (energy + 0.05))
