"""Predicts from each patch's features whether it lies in an object, and where that object's box is."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gric_ray.auditing.boxes.geometry import around, centres_of, sizes_of
from gric_ray.auditing.boxes.grid import Grid
from gric_ray.auditing.boxes.ridge import FoldSums, Linear
from gric_ray.data.rows import Array

_SMALL_AREA = 4  # in patches; the patches of a larger box weigh less, so that small objects are learned too
_OBJECT_WEIGHT = 3
_PENALTY = 0.75  # in units of the features' mean variance


@dataclass(frozen=True)
class AnnotatedImage:
    """An image's unit-length (patches, d) features, and the boxes that passed the geometric checks."""

    tokens: Array
    boxes: Array
    classes: Array  # each box's class number
    crowds: Array  # the boxes of crowd regions, which are neither learned from nor searched
    fold: int
    seed: int

    @cached_property
    def grid(self) -> Grid:
        return Grid(round(len(self.tokens) ** 0.5))

    @cached_property
    def box_maps(self) -> Array:
        """The (boxes + 1, patches, 2) coverage and centreness of each box, and last those of no box at all."""
        maps = np.stack([self.grid.coverage(self.boxes), self.grid.centreness(self.boxes)], axis=-1)
        return np.concatenate([maps, np.zeros((1, len(self.tokens), 2), np.float32)])

    @cached_property
    def claimed(self) -> Array:
        """Each patch's largest coverage and centreness of any box or crowd. Row i leaves out box i."""
        best = self.box_maps.max(axis=0)
        second = np.partition(self.box_maps, -2, axis=0)[-2] if len(self.boxes) else best
        return np.maximum(np.where(self.box_maps >= best, second, best), self.crowded[:, None])

    @cached_property
    def crowded(self) -> Array:
        return np.asarray(self.grid.coverage(self.crowds).max(axis=0, initial=0))


@dataclass(frozen=True)
class PatchMaps:
    """What is predicted for each patch of an image. A patch votes for the box of the object that it lies in."""

    objectness: Array
    centreness: Array
    offsets: Array  # to the centre of that box, as shares of its sides
    log_sizes: Array
    votes: Array


@dataclass(frozen=True)
class PatchHeads:
    presence: list[Linear]
    extent: list[Linear]

    def __call__(self, image: AnnotatedImage) -> PatchMaps:
        objectness, centreness = np.clip(self.presence[image.fold](image.tokens), 0, 1).T
        offsets, log_sizes = np.hsplit(self.extent[image.fold](image.tokens), 2)
        patch = 1 / image.grid.side
        sizes = np.exp(np.clip(log_sizes, np.log(patch / 2), 0))
        centres = np.clip(image.grid.centres + offsets * np.maximum(sizes, patch), 0, 1)
        return PatchMaps(objectness, centreness, offsets, log_sizes, around(centres, sizes))


@dataclass
class PatchSums:
    """The statistics from which `PatchHeads` are fitted."""

    presence: FoldSums = field(default_factory=FoldSums)
    extent: FoldSums = field(default_factory=FoldSums)

    def add(self, image: AnnotatedImage) -> None:
        maps, weights = image.box_maps, np.zeros(len(image.tokens))
        if len(image.boxes):
            # A patch belongs to the box around it in which it lies most centrally.
            owners = (maps[:-1, :, 1] * (maps[:-1, :, 0] > 0)).argmax(axis=0)
            boxes, (coverage, centreness) = image.boxes[owners], maps[owners, np.arange(len(owners))].T
            weights = coverage * (centreness + 0.1) / np.sqrt(np.maximum(image.grid.area_of(boxes) / _SMALL_AREA, 1))
            sizes = np.maximum(sizes_of(boxes), 0.5 / image.grid.side)
            offsets = (centres_of(boxes) - image.grid.centres) / np.maximum(sizes, 1 / image.grid.side)
            self.extent.add(image.fold, image.tokens, np.hstack([offsets, np.log(sizes)]), weights)
        self.presence.add(image.fold, image.tokens, maps.max(axis=0), 1 - image.crowded + _OBJECT_WEIGHT * weights)

    def merge(self, other: "PatchSums") -> None:
        self.presence.merge(other.presence)
        self.extent.merge(other.extent)

    def fit(self) -> PatchHeads:
        width = self.presence.width

        def penalty(weight: float, variance: float) -> float:
            return _PENALTY * weight * variance / width

        return PatchHeads(self.presence.fit(penalty), self.extent.fit(penalty))
