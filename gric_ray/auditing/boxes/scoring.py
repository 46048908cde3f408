"""Scores each box of an image for each fault, and proposes the boxes that it lacks. Scores run from 0 to 1."""

from dataclasses import dataclass

import numpy as np

from gric_ray.auditing.boxes.classes import ClassHead, Novelty, patch_features
from gric_ray.auditing.boxes.geometry import iou, suppress
from gric_ray.auditing.boxes.patch_maps import AnnotatedImage, PatchHeads, PatchMaps
from gric_ray.auditing.boxes.placement import NO_BOX, Placement, unclaimed_votes
from gric_ray.data.rows import Array

_MAX_PROPOSALS, _MIN_CENTRENESS, _MIN_MISSING_SCORE = 100, 0.1, 0.1
# A proposal's score is halved at this many uncovered patches, or at this share of a typical box if that is less.
_SURE_AREA, _SURE_SHARE = 3, 0.15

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
        proposed = self._proposed(image, maps)
        given["missing"] = np.zeros(len(image.boxes))
        proposed |= {name: np.zeros(len(proposed["predicted_iou"])) for name in ("misplaced", "spurious")}
        rows = {name: np.concatenate([given[name], proposed[name]]) for name in given}
        return rows | {"stray": self.novelty(image.fold, rows["features"]) * _holds_object(rows["predicted_iou"])}

    def _given(self, image: AnnotatedImage, maps: PatchMaps) -> Columns:
        boxes, area = image.boxes, image.grid.area_of(image.boxes)
        predicted_iou, refined, refined_iou = self.placement.refine(image, maps, boxes, np.arange(len(boxes)))
        coverage = image.box_maps[:-1, :, 0]
        # A box on nothing may still overlap its neighbours' objects.
        own_patches = coverage * (1.05 - image.claimed[:-1, :, 0])
        objectness, own_objectness = (w @ maps.objectness / w.sum(axis=1) for w in (coverage, own_patches))
        visibility = np.minimum(np.sqrt(area), 1)  # the maps say little about a box that is smaller than a patch
        distance = 1 - np.array([iou(boxes[at : at + 1], refined[at : at + 1])[0, 0] for at in range(len(boxes))])
        columns = self._classified(image, boxes, image.classes)
        return columns | {
            "predicted_iou": predicted_iou,
            "refined": refined,
            "misplaced": refined_iou * (1 - predicted_iou) * distance * np.minimum(objectness / 0.4, 1) * visibility,
            "spurious": (1 - (own_objectness + predicted_iou) / 2) * visibility,
        }

    def _proposed(self, image: AnnotatedImage, maps: PatchMaps) -> Columns:
        """Find the objects that no box has claimed."""
        votes = unclaimed_votes(image, maps, _MAX_PROPOSALS, _MIN_CENTRENESS)
        _, boxes, predicted_iou = self.placement.refine(image, maps, votes, np.full(len(votes), NO_BOX))
        # Annotators leave out slivers, such as those of objects at the image's edge, far more often than whole objects.
        weights = image.grid.coverage(boxes) * np.sqrt(image.grid.centreness(boxes))
        uncovered = weights @ (maps.objectness * (1 - image.claimed[NO_BOX, :, 0]))
        sure = min(_SURE_AREA, _SURE_SHARE * self.typical_area * len(image.tokens))
        scores = predicted_iou * uncovered / (uncovered + sure)
        kept = suppress(boxes, scores, 0.3, _MAX_PROPOSALS)
        kept = kept[scores[kept] >= _MIN_MISSING_SCORE]
        columns = self._classified(image, boxes[kept], np.full(len(kept), -1))
        return columns | {"predicted_iou": predicted_iou[kept], "refined": boxes[kept], "missing": scores[kept]}

    def _classified(self, image: AnnotatedImage, boxes: Array, classes: Array) -> Columns:
        features = patch_features(image, boxes)
        own = {"corners": boxes, "class": classes, "features": features, "area": image.grid.area_of(boxes)}
        return own | vars(self.classes(image.fold, features, classes))


def wrong_label_scores(rival_margin: Array, predicted_iou: Array) -> Array:
    """Score how surely another class is right."""
    return np.asarray(np.clip((rival_margin + 1) / 2, 0, 1) * _holds_object(predicted_iou))


def _holds_object(predicted_iou: Array) -> Array:
    """Weigh a score that is about a box's class, since a box that fits no object has none."""
    return np.minimum(predicted_iou / 0.5, 1)
