"""Whether two thumbnails show one picture: laid over each other as well as can be, do their fine patterns agree?

A coarse search over crops, quarter turns and mirrors gives the start, and Lucas and Kanade's method an affine map.
Two shots of one thing differ by more than such a map, and by more than brightness.
"""

import numpy as np
from scipy.fft import dctn

from gric_ray.data.decoding.image_stats import SIDE
from gric_ray.data.rows import Array

_COARSE, _LEAST_COARSE = 12, 0.55
_SPANS = np.array([(start, 1 - end) for start in (0, 0.06, 0.12) for end in (0, 0.06, 0.12)], np.float32)
_LEVELS = ((1.5, 4.0, 2, 4), (0.6, 2.0, 1, 3))  # the two blurs of a band, the step between pixels, and iterations
_INNER = slice(2, SIDE - 2)
_SLACK, _OFF_CENTRE = 0.4, 0.12  # pixels of a thumbnail
_PAIRS_AT_ONCE = 64
_FREQUENCIES = 10


def signatures(thumbnails: Array) -> Array:
    """Vectors that quarter turns, mirrors and brightness leave alone, to search for copies that embeddings miss."""
    sizes = np.abs(dctn(thumbnails.astype(np.float32), axes=(1, 2))[:, :_FREQUENCIES, :_FREQUENCIES])
    weighted = (sizes + sizes.swapaxes(1, 2)) * np.hypot(*np.ogrid[:_FREQUENCIES, :_FREQUENCIES])
    return np.asarray(weighted[:, *np.triu_indices(_FREQUENCIES)] + 1e-3, np.float32)


def agreement(thumbnails: Array, pairs: Array) -> tuple[Array, Array]:
    """A correlation for each of (n, 2) rows: 0 for pictures that are nothing alike, and for flat ones.

    Also whether an edit explains their map, as it does a crop or a tilt. A camera that moved gives another.
    """
    found, is_edit = np.zeros(len(pairs)), np.zeros(len(pairs), bool)
    for at in range(0, len(pairs), _PAIRS_AT_ONCE):
        a, b = thumbnails[pairs[at : at + _PAIRS_AT_ONCE].T].astype(np.float32)
        (forward, start), (backward, back_start) = _coarse(a, b), _coarse(b, a)
        if len(close := np.flatnonzero(np.maximum(forward, backward) > _LEAST_COARSE)):
            swap = backward > forward
            whole, part = (np.where(swap[:, None, None], *both)[close] for both in ((b, a), (a, b)))
            found[at + close], maps = _fine(whole, part, np.where(swap, back_start, start)[close])
            is_edit[at + close] = _is_edit(maps)
    return found, is_edit


def _is_edit(maps: Array) -> Array:
    """The centre stays where it is, or one picture lies wholly within the other."""
    corners = np.array([[-1, -1, 1, 1], [-1, 1, -1, 1], [1, 1, 1, 1]])
    beyond = (np.abs(maps @ corners).reshape(len(maps), -1) - 1) * SIDE / 2  # pixels outside the frame
    outside, inside = beyond.max(axis=1), -beyond.min(axis=1)
    is_nested = (np.minimum(outside, inside) < _SLACK) & (np.maximum(outside, inside) > 2 * _SLACK)
    return np.asarray(is_nested | (np.abs(maps[:, :, 2]).max(axis=1) * SIDE / 2 < _OFF_CENTRE))


def _window(centres: Array, width: float | Array) -> Array:
    """A matrix that blurs one axis, and samples it at `centres`."""
    weights = np.exp(-0.5 * ((np.arange(SIDE) - centres[..., None]) / width) ** 2)
    weights[weights < 1e-6] = 0  # or float32 products slow down on denormal numbers
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True), np.float32).reshape(-1, SIDE)


_STEPS = np.diff(_SPANS) * SIDE / _COARSE
_CENTRES = _SPANS[:, :1] * SIDE + _STEPS * (np.arange(_COARSE) + 0.5) - 0.5
_NARROW, _WIDE = (_window(_CENTRES, width * _STEPS[..., None]) for width in (0.5, 1.5))


def _turns(images: Array) -> Array:
    return np.stack([np.rot90(side, k, (1, 2)) for side in (images, images[:, :, ::-1]) for k in range(4)], axis=1)


def _coarse(whole: Array, part: Array) -> tuple[Array, Array]:
    """The best correlation of a crop of `whole` with a turn of `part`, and the number of that choice."""

    def detail(images: Array, spans: int) -> Array:
        narrow, wide = _NARROW[: spans * _COARSE], _WIDE[: spans * _COARSE]
        grid = (narrow @ images @ narrow.T - wide @ images @ wide.T).reshape(-1, spans, _COARSE, spans, _COARSE)
        rows = grid.swapaxes(2, 3).reshape(len(images), spans**2, -1)
        return np.asarray(rows / np.sqrt(np.einsum("ijk,ijk->ij", rows, rows) + 1)[..., None])

    turned = _turns(detail(part, 1).reshape(-1, _COARSE, _COARSE)).reshape(len(part), 8, -1)
    correlations = (detail(whole, len(_SPANS)) @ turned.swapaxes(1, 2)).reshape(len(part), -1)
    return correlations.max(axis=1), correlations.argmax(axis=1)


def _fine(whole: Array, part: Array, start: Array) -> tuple[Array, Array]:
    n = len(whole)
    down, across, turn = np.unravel_index(start, (len(_SPANS), len(_SPANS), 8))
    part, maps = _turns(part)[np.arange(n), turn], np.zeros((n, 2, 3), np.float32)
    for axis, spans in enumerate((_SPANS[down], _SPANS[across])):
        maps[:, axis, axis], maps[:, axis, 2] = spans[:, 1] - spans[:, 0], spans.sum(axis=1) - 1
    for narrow, wide, step, iterations in _LEVELS:
        moving, fixed = _band(whole, narrow, wide), _band(part, narrow, wide)
        some = slice(_INNER.start, _INNER.stop, step)
        points, target = _points(some), fixed[:, some, some].reshape(n, -1)
        slopes = (slope[:, some, some].reshape(n, 1, -1) * (SIDE / 2) for slope in np.gradient(fixed, axis=(1, 2)))
        jacobian = np.concatenate([slope * points for slope in slopes], axis=1)
        solver = np.linalg.inv(jacobian @ jacobian.swapaxes(1, 2) + np.eye(6, dtype=np.float32)) @ jacobian
        for _ in range(iterations):
            values, inside = _sample(moving, maps @ points)
            maps += (solver @ ((target - values) * inside)[..., None]).reshape(n, 2, 3)
    laid, inside = (x.reshape(n, SIDE, SIDE) for x in _sample(whole, maps @ _points(slice(None))))
    a, b = ((x * inside)[:, _INNER, _INNER].reshape(n, -1) for x in (_band(laid, narrow, wide), fixed))
    correlations = (a * b).sum(axis=1) / np.sqrt((a * a).sum(axis=1) * (b * b).sum(axis=1) + 1)
    return np.where(inside.mean(axis=(1, 2)) > 0.6, correlations, 0), maps


def _band(images: Array, narrow: float, wide: float) -> Array:
    """Detail between two scales, at one contrast everywhere, so that a faint pattern counts as a strong edge does."""

    def blurred(x: Array, width: float) -> Array:
        window = _window(np.arange(SIDE), width)
        return np.asarray(window @ x @ window.T)

    detail = blurred(images, narrow)
    detail -= blurred(detail, wide)
    return np.asarray(detail / (np.sqrt(blurred(detail**2, 1.5 * wide)) + 1))


def _points(some: slice) -> Array:
    """(3, points): y and x from −1 to 1, and ones."""
    line = ((np.arange(SIDE) + 0.5) * 2 / SIDE - 1)[some]
    return np.array([np.repeat(line, len(line)), np.tile(line, len(line)), np.ones(len(line) ** 2)], np.float32)


def _sample(images: Array, points: Array) -> tuple[Array, Array]:
    """Bilinear values at (n, 2, points), and which points lie inside."""
    places = ((points + 1) * (SIDE / 2) - 0.5).clip(0, SIDE - 1.001)
    corners, flat = places.astype(np.int32), images.ravel()
    down, across = (places - corners.astype(np.float32)).swapaxes(0, 1)
    at = corners[:, 0] * SIDE + corners[:, 1] + np.arange(len(images))[:, None] * SIDE**2
    top, bottom = (flat[row] * (1 - across) + flat[row + 1] * across for row in (at, at + SIDE))
    return top + (bottom - top) * down, np.asarray((np.abs(points) <= 1).all(axis=1))
