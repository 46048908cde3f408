"""Compares boxes with one another, and finds the faults that need no pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gric_ray.data.boxes import Corners, LabelledBox
from gric_ray.data.rows import Array

_DOUBLED_IOU, _DOUBLED_IOU_ACROSS_CLASSES = 0.8, 0.9
_OUTSIDE_TOLERANCE = 0.01  # of the image's side; annotation tools round, and some count pixels from 1
_MIN_SIDE = 1e-4


class GeometricFault(NamedTuple):
    """The faults of one box. `mended` is where it should be; a faulty box without one should be removed."""

    faults: tuple[str, ...] = ()
    mended: Corners | None = None


def sizes_of(boxes: Array) -> Array:
    return np.asarray(boxes[:, 2:] - boxes[:, :2])


def centres_of(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] + boxes[:, :2]) / 2)


def around(centres: Array, sizes: Array) -> Array:
    """Make boxes from centres and sizes, clipped to the image."""
    return np.clip(np.hstack([centres - sizes / 2, centres + sizes / 2]), 0, 1)


def iou(some: Array, others: Array) -> Array:
    """Compute the intersection over union of each of `some` with each of `others`."""
    (left, top, right, bottom), other = some.T[:, :, None], others.T
    shared = np.maximum(np.minimum(right, other[2]) - np.maximum(left, other[0]), 0)
    shared *= np.maximum(np.minimum(bottom, other[3]) - np.maximum(top, other[1]), 0)
    union = sizes_of(some).prod(axis=1)[:, None] + sizes_of(others).prod(axis=1) - shared
    return np.asarray(shared / np.maximum(union, 1e-12))


def overlaps_any(corners: Corners | None, others: Sequence[Corners | None], min_iou: float = 0.5) -> bool:
    """Tell whether a box seems to be around the same object as any of some others."""
    drawn = list(filter(None, others))
    return bool(corners and drawn and (iou(np.array([corners]), np.array(drawn)) >= min_iou).any())


def suppress(boxes: Array, scores: Array, max_iou: float, most: int) -> Array:
    """Apply non-maximum suppression. Returns the indices of at most `most` boxes, best first."""
    order, kept = np.argsort(-scores, kind="stable"), list[int]()
    while len(order) and len(kept) < most:
        kept.append(order[0])
        order = order[1:][iou(boxes[order[:1]], boxes[order[1:]])[0] < max_iou]
    return np.array(kept, np.int64)


def geometric_faults(boxes: Sequence[LabelledBox]) -> list[GeometricFault]:
    """Check each box of one image. Of two that are doubled, the later one has the fault."""
    found = [_own_fault(box) for box in boxes]
    solid = [at for at, box in enumerate(boxes) if usable_corners(box, found[at]) and not box.is_crowd]
    corners = np.reshape([usable_corners(boxes[at], found[at]) for at in solid], (-1, 4))
    labels = np.array([boxes[at].label for at in solid], object)
    for row, at in enumerate(solid):
        limits = np.where(labels[:row] == labels[row], _DOUBLED_IOU, _DOUBLED_IOU_ACROSS_CLASSES)
        if (iou(corners[row : row + 1], corners[:row])[0] >= limits).any():
            found[at] = GeometricFault((*found[at].faults, "doubled"))
    return found


def usable_corners(box: LabelledBox, fault: GeometricFault) -> Corners | None:
    """Return where to look at a box's pixels, or None if the box is to be removed anyway."""
    return fault.mended if fault.faults else box.visible


def _own_fault(box: LabelledBox) -> GeometricFault:
    if box.corners is None:
        return GeometricFault(("empty",))
    left, top, right, bottom = box.corners
    outside = ("outside",) * bool(min(box.corners) < -_OUTSIDE_TOLERANCE or max(box.corners) > 1 + _OUTSIDE_TOLERANCE)
    if box.rescaled:
        return GeometricFault(("wrong_unit", *outside), box.rescaled)
    if min(right - left, bottom - top) < _MIN_SIDE:
        # A box that was dragged up or to the left has its corners the wrong way round.
        swapped = LabelledBox(None, (min(left, right), min(top, bottom), max(left, right), max(top, bottom)))
        has_area = min(abs(right - left), abs(bottom - top)) >= _MIN_SIDE
        return GeometricFault(("empty", *outside), swapped.visible if has_area else None)
    return GeometricFault(("outside",), box.visible) if outside or not box.visible else GeometricFault()
