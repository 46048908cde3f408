"""Scores each box of an image for each fault, and proposes the boxes that it lacks. Scores run from 0 to 1."""

from dataclasses import dataclass

import numpy as np

from gric_ray.auditing.boxes.classes import ClassHead, Novelty, patch_features
from gric_ray.auditing.boxes.geometry import iou, suppress
from gric_ray.auditing.boxes.patch_maps import AnnotatedImage, PatchHeads, PatchMaps
from gric_ray.auditing.boxes.placement import NO_BOX, Placement, unclaimed_votes
from gric_ray.data.rows import Array

MISPLACED_FLOOR = 0.18  # a box that scores less is never flagged as misplaced

_MAX_PROPOSALS, _MIN_CENTRENESS, _MIN_MISSING_SCORE = 100, 0.1, 0.1
_SURE_AREA, _SURE_SHARE = 3, 0.15  # a proposal needs this many uncovered patches, or this share of a typical box

Columns = dict[str, Array]


@dataclass(frozen=True)
class BoxHeads:
    """All that is fitted on the patches. `typical_area` is the boxes' geometric mean, as a share of the image."""

    patches: PatchHeads
    placement: Placement
    classes: ClassHead
    novelty: Novelty
    typical_area: float

    def score(self, image: AnnotatedImage) -> Columns:
        """Return a row for each of the image's own boxes, and then for each proposed one."""
        maps = self.patches(image)
        given = self._given(image, maps)
        proposed = self._proposed(image, maps, given["better"][given["misplaced"] > MISPLACED_FLOOR])
        given["missing"] = np.zeros(len(image.boxes))
        proposed |= {name: np.zeros(len(proposed["fit"])) for name in ("misplaced", "spurious")}
        rows = {name: np.concatenate([given[name], proposed[name]]) for name in given}
        return rows | {"stray": self.novelty(image.fold, rows["features"]) * _holds_object(rows["fit"])}

    def _given(self, image: AnnotatedImage, maps: PatchMaps) -> Columns:
        boxes, area = image.boxes, image.grid.area_of(image.boxes)
        fit, better, better_fit = self.placement.refine(image, maps, boxes, np.arange(len(boxes)))
        coverage = image.box_maps[:-1, :, 0]
        # A box on nothing may still overlap its neighbours' objects.
        own_patches = coverage * (1.05 - image.claimed[:-1, :, 0])
        objectness, own_objectness = (w @ maps.objectness / w.sum(axis=1) for w in (coverage, own_patches))
        visibility = np.minimum(np.sqrt(area), 1)  # the maps say little about a box that is smaller than a patch
        distance = 1 - np.array([iou(boxes[at : at + 1], better[at : at + 1])[0, 0] for at in range(len(boxes))])
        columns = self._classified(image, boxes, image.classes)
        return columns | {
            "fit": fit,
            "better": better,
            "misplaced": better_fit * (1 - fit) * distance * np.minimum(objectness / 0.4, 1) * visibility,
            "spurious": (1 - (own_objectness + fit) / 2) * visibility,
        }

    def _proposed(self, image: AnnotatedImage, maps: PatchMaps, taken: Array) -> Columns:
        """Find unclaimed objects, other than those at `taken`, to which misplaced boxes should move."""
        votes = unclaimed_votes(image, maps, _MAX_PROPOSALS, _MIN_CENTRENESS)
        _, boxes, fit = self.placement.refine(image, maps, votes, np.full(len(votes), NO_BOX))
        # Annotators leave out slivers, such as those of objects at the image's edge, far more often than whole objects.
        weights = image.grid.coverage(boxes) * np.sqrt(image.grid.centreness(boxes))
        uncovered = weights @ (maps.objectness * (1 - image.claimed[NO_BOX, :, 0]))
        sure = min(_SURE_AREA, _SURE_SHARE * self.typical_area * len(image.tokens))
        scores = fit * uncovered / (uncovered + sure) * (iou(boxes, taken).max(axis=1, initial=0) < 0.4)
        kept = suppress(boxes, scores, 0.3, _MAX_PROPOSALS)
        kept = kept[scores[kept] >= _MIN_MISSING_SCORE]
        columns = self._classified(image, boxes[kept], np.full(len(kept), -1))
        return columns | {"fit": fit[kept], "better": boxes[kept], "missing": scores[kept]}

    def _classified(self, image: AnnotatedImage, boxes: Array, classes: Array) -> Columns:
        features = patch_features(image, boxes)
        own = {"corners": boxes, "class": classes, "features": features, "area": image.grid.area_of(boxes)}
        return own | vars(self.classes(image.fold, features, classes))


def wrong_label_scores(against: Array, fit: Array) -> Array:
    """Score how surely another class is right."""
    return np.asarray(np.clip((against + 1) / 2, 0, 1) * _holds_object(fit))


def _holds_object(fit: Array) -> Array:
    """Weigh a score that is about a box's class, since a box that fits no object has none."""
    return np.minimum(fit / 0.5, 1)
