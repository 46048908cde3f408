"""Checks whether two thumbnails show the same picture, by aligning them and correlating their fine detail.

A coarse search over crops, quarter turns and mirror images gives a starting point, which the Lucas-Kanade method
refines to an affine map. Two separate shots of one subject differ by more than such a map and a change of brightness.
"""

import numpy as np
from scipy.fft import dctn

from gric_ray.data.decoding.image_stats import SIDE
from gric_ray.data.rows import Array

_COARSE_SIDE, _MIN_COARSE_CORRELATION = 12, 0.55
_CROP_SPANS = np.array([(start, 1 - end) for start in (0, 0.06, 0.12) for end in (0, 0.06, 0.12)], np.float32)
# For each refinement level: the two blur widths of its band-pass filter, its pixel stride, and its iterations.
_LEVELS = ((1.5, 4.0, 2, 4), (0.6, 2.0, 1, 3))
_INNER = slice(2, SIDE - 2)
_EDGE_TOLERANCE, _CENTRE_TOLERANCE = 0.4, 0.12  # in thumbnail pixels
_PAIRS_PER_BATCH = 64
_FREQUENCIES = 10


def signatures(thumbnails: Array) -> Array:
    """Compute a DCT descriptor of each thumbnail, to search for copies that the embeddings miss.

    It is invariant to quarter turns, mirroring and brightness.
    """
    sizes = np.abs(dctn(thumbnails.astype(np.float32), axes=(1, 2))[:, :_FREQUENCIES, :_FREQUENCIES])
    weighted = (sizes + sizes.swapaxes(1, 2)) * np.hypot(*np.ogrid[:_FREQUENCIES, :_FREQUENCIES])
    return np.asarray(weighted[:, *np.triu_indices(_FREQUENCIES)] + 1e-3, np.float32)


def agreement(thumbnails: Array, pairs: Array) -> tuple[Array, Array]:
    """Align each of the (n, 2) pairs of thumbnails, and correlate their detail.

    Returns the correlations, which are 0 for unrelated or flat pictures. Also returns whether each pair lines up as an
    edit such as a crop or a tilt would; two shots from a camera that moved do not.
    """
    found, is_edit = np.zeros(len(pairs)), np.zeros(len(pairs), bool)
    for at in range(0, len(pairs), _PAIRS_PER_BATCH):
        a, b = thumbnails[pairs[at : at + _PAIRS_PER_BATCH].T].astype(np.float32)
        (forward, start), (backward, back_start) = _coarse_search(a, b), _coarse_search(b, a)
        if len(close := np.flatnonzero(np.maximum(forward, backward) > _MIN_COARSE_CORRELATION)):
            swap = backward > forward
            whole, part = (np.where(swap[:, None, None], *both)[close] for both in ((b, a), (a, b)))
            found[at + close], maps = _refine(whole, part, np.where(swap, back_start, start)[close])
            is_edit[at + close] = _is_edit(maps)
    return found, is_edit


def _is_edit(maps: Array) -> Array:
    """Tell which affine maps look like an edit: the centre stays in place, or one picture lies within the other."""
    corners = np.array([[-1, -1, 1, 1], [-1, 1, -1, 1], [1, 1, 1, 1]])
    beyond = (np.abs(maps @ corners).reshape(len(maps), -1) - 1) * SIDE / 2  # pixels outside the frame
    outside, inside = beyond.max(axis=1), -beyond.min(axis=1)
    is_nested = (np.minimum(outside, inside) < _EDGE_TOLERANCE) & (np.maximum(outside, inside) > 2 * _EDGE_TOLERANCE)
    return np.asarray(is_nested | (np.abs(maps[:, :, 2]).max(axis=1) * SIDE / 2 < _CENTRE_TOLERANCE))


def _gaussian_window(centres: Array, width: float | Array) -> Array:
    """Build a matrix that blurs along one axis, and samples the result at `centres`."""
    weights = np.exp(-0.5 * ((np.arange(SIDE) - centres[..., None]) / width) ** 2)
    weights[weights < 1e-6] = 0  # or float32 products slow down on denormal numbers
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True), np.float32).reshape(-1, SIDE)


_STEPS = np.diff(_CROP_SPANS) * SIDE / _COARSE_SIDE
_CENTRES = _CROP_SPANS[:, :1] * SIDE + _STEPS * (np.arange(_COARSE_SIDE) + 0.5) - 0.5
_NARROW, _WIDE = (_gaussian_window(_CENTRES, width * _STEPS[..., None]) for width in (0.5, 1.5))


def _orientations(images: Array) -> Array:
    """Stack the eight quarter turns and mirror images of each image."""
    return np.stack([np.rot90(side, k, (1, 2)) for side in (images, images[:, :, ::-1]) for k in range(4)], axis=1)


def _coarse_search(whole: Array, part: Array) -> tuple[Array, Array]:
    """Match every crop of `whole` with every orientation of `part`. Returns the best correlation and its index."""

    def detail(images: Array, spans: int) -> Array:
        narrow, wide = _NARROW[: spans * _COARSE_SIDE], _WIDE[: spans * _COARSE_SIDE]
        grid = (narrow @ images @ narrow.T - wide @ images @ wide.T).reshape(
            -1, spans, _COARSE_SIDE, spans, _COARSE_SIDE
        )
        rows = grid.swapaxes(2, 3).reshape(len(images), spans**2, -1)
        return np.asarray(rows / np.sqrt(np.einsum("ijk,ijk->ij", rows, rows) + 1)[..., None])

    turned = _orientations(detail(part, 1).reshape(-1, _COARSE_SIDE, _COARSE_SIDE)).reshape(len(part), 8, -1)
    correlations = (detail(whole, len(_CROP_SPANS)) @ turned.swapaxes(1, 2)).reshape(len(part), -1)
    return correlations.max(axis=1), correlations.argmax(axis=1)


def _refine(whole: Array, part: Array, start: Array) -> tuple[Array, Array]:
    """Refine the coarse match `start` by Lucas-Kanade iterations. Returns the correlations and the affine maps."""
    n = len(whole)
    down, across, turn = np.unravel_index(start, (len(_CROP_SPANS), len(_CROP_SPANS), 8))
    part, maps = _orientations(part)[np.arange(n), turn], np.zeros((n, 2, 3), np.float32)
    for axis, spans in enumerate((_CROP_SPANS[down], _CROP_SPANS[across])):
        maps[:, axis, axis], maps[:, axis, 2] = spans[:, 1] - spans[:, 0], spans.sum(axis=1) - 1
    for narrow, wide, step, iterations in _LEVELS:
        moving, fixed = _band_pass(whole, narrow, wide), _band_pass(part, narrow, wide)
        some = slice(_INNER.start, _INNER.stop, step)
        points, target = _grid_points(some), fixed[:, some, some].reshape(n, -1)
        slopes = (slope[:, some, some].reshape(n, 1, -1) * (SIDE / 2) for slope in np.gradient(fixed, axis=(1, 2)))
        jacobian = np.concatenate([slope * points for slope in slopes], axis=1)
        solver = np.linalg.inv(jacobian @ jacobian.swapaxes(1, 2) + np.eye(6, dtype=np.float32)) @ jacobian
        for _ in range(iterations):
            values, inside = _interpolate(moving, maps @ points)
            maps += (solver @ ((target - values) * inside)[..., None]).reshape(n, 2, 3)
    warped, inside = (x.reshape(n, SIDE, SIDE) for x in _interpolate(whole, maps @ _grid_points(slice(None))))
    a, b = ((x * inside)[:, _INNER, _INNER].reshape(n, -1) for x in (_band_pass(warped, narrow, wide), fixed))
    correlations = (a * b).sum(axis=1) / np.sqrt((a * a).sum(axis=1) * (b * b).sum(axis=1) + 1)
    return np.where(inside.mean(axis=(1, 2)) > 0.6, correlations, 0), maps


def _band_pass(images: Array, narrow: float, wide: float) -> Array:
    """Keep the detail between two scales, with local contrast normalised so that faint patterns count like edges."""

    def blurred(x: Array, width: float) -> Array:
        window = _gaussian_window(np.arange(SIDE), width)
        return np.asarray(window @ x @ window.T)

    detail = blurred(images, narrow)
    detail -= blurred(detail, wide)
    return np.asarray(detail / (np.sqrt(blurred(detail**2, 1.5 * wide)) + 1))


def _grid_points(some: slice) -> Array:
    """Return (3, points) homogeneous pixel coordinates: y and x from −1 to 1, and ones."""
    line = ((np.arange(SIDE) + 0.5) * 2 / SIDE - 1)[some]
    return np.array([np.repeat(line, len(line)), np.tile(line, len(line)), np.ones(len(line) ** 2)], np.float32)


def _interpolate(images: Array, points: Array) -> tuple[Array, Array]:
    """Sample images bilinearly at (n, 2, points) coordinates. Also returns which points lie inside the image."""
    places = ((points + 1) * (SIDE / 2) - 0.5).clip(0, SIDE - 1.001)
    corners, flat = places.astype(np.int32), images.ravel()
    down, across = (places - corners.astype(np.float32)).swapaxes(0, 1)
    at = corners[:, 0] * SIDE + corners[:, 1] + np.arange(len(images))[:, None] * SIDE**2
    top, bottom = (flat[row] * (1 - across) + flat[row + 1] * across for row in (at, at + SIDE))
    return top + (bottom - top) * down, np.asarray((np.abs(points) <= 1).all(axis=1))
