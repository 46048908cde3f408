"""Lines up two thumbnails that may show the same picture, or overlapping parts of one scene.

A coarse search over shifts, zooms, quarter turns and mirror images gives a starting point, which the Lucas-Kanade
method refines to an affine map. Coordinates run from −1 to 1 across a thumbnail, y before x.
"""

import functools
from dataclasses import dataclass

import numpy as np
from scipy.fft import irfft2, rfft2

from gric_ray.data.decoding.image_stats import SIDE
from gric_ray.data.rows import Array

PIXEL = 2 / SIDE  # the width of a thumbnail's pixel, in those coordinates

_COARSE_SIDE, _PADDED_SIDE = 20, 28
_MIN_OVERLAP = 0.45
# The height and width that one picture may have within the other. A turned or mirrored one is tried at the first two.
_ZOOMS = ((1, 1), (0.9, 0.9), (0.95, 0.95), (0.81, 0.81), (0.73, 0.73), (1, 0.87), (0.87, 1), (1, 0.75), (0.75, 1))
_POSES = [(turn, zoom) for turn in range(8) for zoom in (_ZOOMS[:2] if turn else _ZOOMS)]
_SHIFTS = np.fft.fftfreq(_PADDED_SIDE) * 2 * _PADDED_SIDE / _COARSE_SIDE
# For each refinement level: the two blur widths of its band-pass filter, its pixel stride, and its iterations.
_LEVELS = ((1.0, 3.0, 2, 6), (0.6, 2.0, 1, 3))
_FAINTEST = 2.5  # grey levels; fainter detail is mostly noise, and is not amplified
_OUTLIER_RESIDUAL = 1.0  # a pixel that differs by more, as under a watermark, has little say in the alignment


@dataclass(frozen=True)
class Alignment:
    """Pairs of thumbnails, with the (n, 2, 3) affine `maps` from each `part` to its place in the `whole`."""

    whole: Array
    part: Array
    maps: Array

    def __getitem__(self, rows: Array) -> "Alignment":
        return Alignment(self.whole[rows], self.part[rows], self.maps[rows])

    def warped(self) -> tuple[Array, Array]:
        """Resample each whole to the pixels of its part. Also returns each pixel's distance inside the whole's edge."""
        points = self.maps @ _grid_points(slice(None))
        shape = self.part.shape
        return _interpolate(self.whole, points).reshape(shape), (1 - np.abs(points).max(axis=1)).reshape(shape) / PIXEL


def coarse_alignment(a: Array, b: Array) -> tuple[Array, Alignment]:
    """Find the best rough alignment of each pair, by correlating their detail at every shift.

    Also returns its strength, which is 1 for equal pictures and less for a smaller or a worse overlap.
    """
    detail, views = band_pass(np.stack([a, b]), 0.5, 3.0), {}
    for height, width in _ZOOMS:
        view = _shrinker(height) @ detail @ _shrinker(width).T
        views[height, width] = view / np.sqrt((view**2).sum(axis=(2, 3), keepdims=True) / (height * width) + 1e-3)
    spectra = rfft2(np.stack([_turned(views[zoom], turn) for turn, zoom in _POSES], axis=2))
    correlations = irfft2(spectra[::-1, :, :1] * spectra.conj(), (_PADDED_SIDE,) * 2) * _overlap_weights()
    strengths = correlations.swapaxes(0, 1).reshape(len(a), -1)
    b_is_part, poses, down, across = np.unravel_index(strengths.argmax(axis=1), (2, *correlations.shape[2:]))
    maps = np.zeros((len(a), 2, 3), np.float32)
    maps[:, [0, 1], [0, 1]] = [_POSES[pose][1] for pose in poses]
    maps[:, :, 2] = _SHIFTS[np.column_stack([down, across])]
    whole, part = (np.where(b_is_part[:, None, None], *both) for both in ((a, b), (b, a)))
    part = np.stack([_turned(image, _POSES[pose][0]) for image, pose in zip(part, poses, strict=True)])
    return strengths.max(axis=1), Alignment(whole, part, maps)


def refined(start: Alignment) -> Alignment:
    """Improve a rough alignment to a small fraction of a pixel, by robust Lucas-Kanade iterations."""
    n, maps = len(start.maps), start.maps.copy()
    for narrow, wide, step, iterations in _LEVELS:
        moving, fixed = band_pass(start.whole, narrow, wide), band_pass(start.part, narrow, wide)
        some = slice(2, SIDE - 2, step)
        points, target = _grid_points(some), fixed[:, some, some].reshape(n, -1)
        slopes = (slope[:, some, some].reshape(n, 1, -1) / PIXEL for slope in np.gradient(fixed, axis=(1, 2)))
        jacobian = np.concatenate([slope * points for slope in slopes], axis=1)
        for _ in range(iterations):
            places = maps @ points
            residuals = target - _interpolate(moving, places)
            weights = (np.abs(places) <= 1).all(axis=1) / (1 + (residuals / _OUTLIER_RESIDUAL) ** 2)
            weighted = jacobian * weights[:, None]
            curvature = weighted @ jacobian.swapaxes(1, 2) + np.eye(6, dtype=np.float32)
            maps += np.linalg.solve(curvature, weighted @ residuals[..., None]).reshape(n, 2, 3)
    return Alignment(start.whole, start.part, maps)


def blurred(images: Array, width: float) -> Array:
    """Apply a Gaussian blur of this standard deviation, in pixels."""
    return np.asarray(_blur_matrix(width) @ images @ _blur_matrix(width).T)


def band_pass(images: Array, narrow: float, wide: float) -> Array:
    """Keep the detail between two scales, with local contrast normalised so that faint patterns count like edges."""
    detail = blurred(images, narrow)
    detail -= blurred(detail, wide)
    return np.asarray(detail / (np.sqrt(blurred(detail**2, 1.5 * wide)) + _FAINTEST))


def _gaussian_window(centres: Array, width: float) -> Array:
    """Build a matrix that blurs along one axis, and samples the result at `centres`."""
    weights = np.exp(-0.5 * ((np.arange(SIDE) - centres[:, None]) / width) ** 2)
    weights[weights < 1e-6] = 0  # or float32 products slow down on denormal numbers
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


@functools.cache
def _blur_matrix(width: float) -> Array:
    return _gaussian_window(np.arange(SIDE), width)


@functools.cache
def _shrinker(zoom: float) -> Array:
    """Build a matrix that shrinks one axis to `zoom` times the coarse side, centred between margins of zeros."""
    half = _COARSE_SIDE * zoom / 2
    places = (np.arange(_PADDED_SIDE) + 0.5 - _PADDED_SIDE / 2) / half
    window = _gaussian_window((places.clip(-1, 1) + 1) / PIXEL - 0.5, 0.2 * SIDE / half)
    return np.asarray(window * ((1 - np.abs(places)) * half).clip(0, 1)[:, None], np.float32)


@functools.cache
def _overlap_weights() -> Array:
    """Weigh each pose and shift, to make up in part for a small overlap. The smallest overlaps get no weight."""

    def shared(zoom: float) -> Array:
        return np.asarray(np.minimum(1, _SHIFTS + zoom) - np.maximum(-1, _SHIFTS - zoom)).clip(1e-3) / 2

    areas = np.array([np.outer(shared(height), shared(width)) for _, (height, width) in _POSES], np.float32)
    return np.asarray((areas > _MIN_OVERLAP) / areas**0.25)


def _turned(images: Array, turn: int) -> Array:
    """Apply one of the eight quarter turns and mirror images."""
    return np.rot90(images[..., ::-1] if turn >= 4 else images, turn % 4, (-2, -1))


def _grid_points(some: slice) -> Array:
    """Return the (3, points) homogeneous coordinates of some rows and columns of pixels."""
    line = ((np.arange(SIDE) + 0.5) * PIXEL - 1)[some]
    return np.array([np.repeat(line, len(line)), np.tile(line, len(line)), np.ones(len(line) ** 2)], np.float32)


def _interpolate(images: Array, points: Array) -> Array:
    """Sample images bilinearly at (n, 2, points) coordinates."""
    places = ((points + 1) / PIXEL - 0.5).clip(0, SIDE - 1.001)
    corners, flat = places.astype(np.int32), images.ravel()
    down, across = (places - corners.astype(np.float32)).swapaxes(0, 1)
    at = corners[:, 0] * SIDE + corners[:, 1] + np.arange(len(images))[:, None] * SIDE**2
    top, bottom = (flat[row] * (1 - across) + flat[row + 1] * across for row in (at, at + SIDE))
    return np.asarray(top + (bottom - top) * down)
