"""Rates how well a box fits an object that no other box has claimed, and moves it to fit better.

It learns this from the data set's own boxes, shifted and resized at random. Its inputs are the patch maps in and around
a box, so it needs few examples.
"""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from gric_ray.auditing.boxes.geometry import around, centres_of, iou, sizes_of, suppress
from gric_ray.auditing.boxes.patch_maps import AnnotatedImage, PatchMaps
from gric_ray.auditing.boxes.ridge import FoldSums, Linear
from gric_ray.data.rows import Array

NO_BOX = -1  # in the place of a box's index: a candidate that would be added to all the image's boxes

_BINS, _ZOOM_OUT = 6, 1.6
_RANDOM_FEATURES, _BANDWIDTH = 512, 0.4
_PENALTY = 5e-3
_SHIFTED_BOXES, _VOTED_BOXES, _UNCLAIMED_BOXES = 48, 8, 4  # examples from each image
_SHIFTS = (0.02, 0.06, 0.15, 0.25, 0.35, 1.5)  # standard deviations, as shares of a box's sides
_MIN_IOU_TO_MOVE = 0.12
_STEPS = 2
_IMAGES_AT_ONCE = 64


@dataclass(frozen=True)
class Placement:
    """The fitted regressions: to a box's IoU with its object, and to the move that takes it there."""

    overlap: list[Linear]
    move: list[Linear]

    def refine(self, image: AnnotatedImage, maps: PatchMaps, boxes: Array, replaced: Array) -> tuple[Array, ...]:
        """Return each box's predicted IoU, the box after a few moves, and that one's predicted IoU.

        `replaced` has the index of the image's box that each would stand in for.
        """
        fits = []
        for step in range(_STEPS + 1):
            features = _features(image, maps, boxes, replaced)
            fits.append(np.clip(self.overlap[image.fold](features)[:, 0], 0, 1))
            if step < _STEPS:
                boxes = _moved(boxes, np.clip(self.move[image.fold](features), -1, 1), image)
        return fits[0], boxes, fits[-1]


@dataclass
class PlacementSums:
    """The statistics from which a `Placement` is fitted."""

    overlap: FoldSums = field(default_factory=lambda: FoldSums(np.float32))
    move: FoldSums = field(default_factory=lambda: FoldSums(np.float32))

    @classmethod
    def of(cls, images: Iterable[tuple[AnnotatedImage, PatchMaps]]) -> Self:
        """Draw examples from some images. They are added a few images at a time, since each sum is a large matrix."""
        sums, examples = cls(), ((image.fold, _examples(image, maps)) for image, maps in images)
        while batch := list(itertools.islice(examples, _IMAGES_AT_ONCE)):
            for fold in {fold for fold, _ in batch}:
                own = (some for its_fold, some in batch if its_fold == fold)
                features, overlaps, moves = map(np.concatenate, zip(*own, strict=True))
                sums.overlap.add(fold, features, overlaps[:, None])
                sums.move.add(fold, features, moves, overlaps > _MIN_IOU_TO_MOVE)
        return sums

    def merge(self, other: "PlacementSums") -> None:
        self.overlap.merge(other.overlap)
        self.move.merge(other.move)

    def fit(self) -> Placement:
        return Placement(*(sums.fit(lambda weight, _: _PENALTY * weight) for sums in (self.overlap, self.move)))


def unclaimed_votes(image: AnnotatedImage, maps: PatchMaps, most: int, floor: float = 0) -> Array:
    """Return the boxes that the most central patches outside the given boxes vote for."""
    coverage, centreness = image.claimed[NO_BOX].T
    scores = maps.centreness * (1 - centreness) * (1 - 0.7 * coverage)
    votes, scores = maps.votes[scores >= floor], scores[scores >= floor]
    return np.asarray(votes[suppress(votes, scores, 0.4, most)])


def _examples(image: AnnotatedImage, maps: PatchMaps) -> tuple[Array, Array, Array]:
    """Draw candidates. Returns their features, their IoU with the box that they stand in for, and the move to it."""
    random, boxes = np.random.default_rng(image.seed), unclaimed_votes(image, maps, _UNCLAIMED_BOXES)
    replaced = np.full(len(boxes), NO_BOX)
    if len(image.boxes):
        chances = np.bincount(image.classes)[image.classes] ** -0.5
        drawn = random.choice(len(chances), _SHIFTED_BOXES + _VOTED_BOXES, p=chances / chances.sum())
        spreads = random.choice(_SHIFTS, (_SHIFTED_BOXES, 1))
        shifts, growth = random.normal(size=(2, _SHIFTED_BOXES, 2)) * [spreads, np.minimum(spreads, 0.4)]
        growth -= np.minimum(spreads, 0.3) * random.random((_SHIFTED_BOXES, 1))
        shifted = _moved(image.boxes[drawn[:_SHIFTED_BOXES]], np.hstack([shifts, growth]), image)
        weights = image.grid.inner_weights(image.boxes[drawn[_SHIFTED_BOXES:]], power=1)
        voters = (weights / random.exponential(size=weights.shape)).argmax(axis=1)
        boxes, replaced = np.vstack([boxes, shifted, maps.votes[voters]]), np.append(replaced, drawn)
    targets, sizes = np.vstack([image.boxes, [0, 0, 1e-6, 1e-6]])[replaced], np.maximum(sizes_of(boxes), 1e-3)
    moves = np.hstack([(centres_of(targets) - centres_of(boxes)) / sizes, np.log(sizes_of(targets) / sizes)])
    return _features(image, maps, boxes, replaced), iou(boxes, targets).diagonal(), np.clip(moves, -1, 1)


def _moved(boxes: Array, moves: Array, image: AnnotatedImage) -> Array:
    """Shift boxes by shares of their sides, and scale them by logarithms."""
    sizes = sizes_of(boxes)
    centres = np.clip(centres_of(boxes) + moves[:, :2] * sizes, 0.01, 0.99)
    return around(centres, np.maximum(sizes * np.exp(moves[:, 2:]), 0.5 / image.grid.side))


def _features(image: AnnotatedImage, maps: PatchMaps, boxes: Array, replaced: Array) -> Array:
    """Describe boxes by the maps in and around them. Random Fourier features let a linear head fit curves."""
    grid = image.grid
    bins = grid.bins(boxes, _BINS, _ZOOM_OUT)
    predicted = np.column_stack([maps.objectness, maps.centreness, 2 * maps.offsets * maps.objectness[:, None]])
    seen, claimed = grid.pool(predicted, bins), grid.pool(image.claimed[replaced], bins)
    binned = np.concatenate([seen, seen[..., :2] * (1 - claimed), claimed / 2], axis=-1) / _BINS
    in_image = [weights.sum(axis=-1) / 5 for weights in bins]
    flat = binned.reshape(len(boxes), _BINS**2 * binned.shape[-1])
    plain = np.hstack([flat, *in_image, _agreement(image, maps, boxes, replaced)], dtype=np.float32)
    waves = _random_waves(plain.shape[1])(plain)
    return np.hstack([plain, np.cos(waves) * np.float32(2 * (2 / _RANDOM_FEATURES) ** 0.5)])


def _agreement(image: AnnotatedImage, maps: PatchMaps, boxes: Array, replaced: Array) -> Array:
    """Compare each box with the votes of the patches inside it, and with the image's other boxes and edges."""
    weights, sizes = image.grid.inner_weights(boxes, power=1), np.maximum(sizes_of(boxes), 0.5 / image.grid.side)
    agreement = weights * iou(boxes.astype(np.float32), maps.votes.astype(np.float32))
    voters = weights * (maps.objectness + 0.02)
    voters /= np.maximum(voters.sum(axis=1, keepdims=True), 1e-12)
    growth = voters @ maps.log_sizes - np.log(sizes)
    shifts = 2 * np.clip((voters @ centres_of(maps.votes) - centres_of(boxes)) / sizes, -1, 1)
    neighbours = iou(boxes, image.boxes) * (replaced[:, None] != np.arange(len(image.boxes)))
    support = [weights @ maps.objectness, weights @ maps.centreness, agreement.sum(axis=1), agreement @ maps.objectness]
    at_edges = np.hstack([boxes[:, :2], 1 - boxes[:, 2:]]) < 0.02
    shape = [neighbours.max(axis=1, initial=0), np.log(sizes) / 5, at_edges * 0.3]
    return np.column_stack([*support, growth, abs(growth), shifts, abs(shifts), *shape])


@functools.cache
def _random_waves(width: int) -> Linear:
    random = np.random.default_rng(0)
    frequencies = random.normal(0, _BANDWIDTH, (width, _RANDOM_FEATURES))
    return Linear(frequencies.astype(np.float32), random.uniform(0, 2 * np.pi, _RANDOM_FEATURES).astype(np.float32))
