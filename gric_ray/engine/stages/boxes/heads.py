"""Fits the box heads, in two passes over the stored patch features of a sample of the images."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gric_ray.auditing.boxes.classes import ClassHead, Novelty, add_examples, patch_features
from gric_ray.auditing.boxes.patch_maps import AnnotatedImage, PatchHeads, PatchSums
from gric_ray.auditing.boxes.placement import PlacementSums
from gric_ray.auditing.boxes.ridge import FoldSums
from gric_ray.auditing.boxes.scoring import BoxHeads
from gric_ray.data.boxes import BOXES_COLUMN
from gric_ray.data.rows import Array
from gric_ray.engine.cluster.resources import cpu_count
from gric_ray.engine.stages.boxes.pieces import BoxSurvey, Piece
from gric_ray.io.parallel import ParallelMap

MIN_IMAGES = 20

_SAMPLED_IMAGES, _SAMPLED_IMAGES_PER_CLASS = 2000, 200
_MAX_TASKS = 16


@dataclass(frozen=True)
class _Sample:
    """Draws annotated images with the chance `fair`, and those with a rare class with that class's chance."""

    fair: float
    chances: Mapping[str, float]
    classes: Mapping[str, int]

    def images(self, piece: Piece) -> Iterator[AnnotatedImage]:
        rows = piece.read()
        labels = (cells.values.field("label").to_pylist() if cells.is_valid else None for cells in rows[BOXES_COLUMN])
        # An image that no annotation mentions may never have been looked at, so it teaches nothing.
        chances = [
            0 if some is None else max([self.fair, *(self.chances.get(one or "", 0) for one in some)])
            for some in labels
        ]
        drawn = rows.filter(rows["draw"].to_numpy() / 2.0**64 < np.array(chances))
        return (image for image, _ in piece.annotated(drawn, self.classes))


def fit_heads(survey: BoxSurvey, parallel_map: ParallelMap) -> BoxHeads | None:
    """Fit the heads, or return None if too few different images have boxes."""
    if survey.images_with_boxes < MIN_IMAGES:
        return None
    chances = {name: _SAMPLED_IMAGES_PER_CLASS / count for name, count in survey.images.items()}
    sample = _Sample(_SAMPLED_IMAGES / survey.annotated_images, chances, survey.classes)
    # A task's sums take tens of megabytes, so there are only as many tasks as can run at once.
    tasks = min(len(survey.pieces), cpu_count(), _MAX_TASKS)
    shares = [survey.pieces[at::tasks] for at in range(tasks)]
    patches, classes, placement = PatchSums(), FoldSums(), PlacementSums()
    for of_patches, of_classes in parallel_map(partial(_token_sums, sample, class_sizes(survey)), shares):
        patches.merge(of_patches)
        classes.merge(of_classes)
    if not classes.covers_every_fold:
        return None
    patch_heads = patches.fit()
    for sums in parallel_map(partial(_placement_sums, sample, patch_heads), shares):
        placement.merge(sums)
    typical_area = math.exp(survey.log_area / survey.boxes.total())
    return BoxHeads(patch_heads, placement.fit(), ClassHead.of(classes), Novelty.of(classes), typical_area)


def class_sizes(survey: BoxSurvey) -> Array:
    return np.array([survey.boxes[name] for name in survey.classes])


def _token_sums(sample: _Sample, sizes: Array, pieces: Sequence[Piece]) -> tuple[PatchSums, FoldSums]:
    patches, classes = PatchSums(), FoldSums()
    for piece in pieces:
        examples = defaultdict(list)
        for image in sample.images(piece):
            patches.add(image)
            examples[image.fold].append((patch_features(image, image.boxes), image.classes))
        for fold, some in examples.items():
            features, numbers = map(np.concatenate, zip(*some, strict=True))
            add_examples(classes, fold, features, numbers, sizes)
    return patches, classes


def _placement_sums(sample: _Sample, heads: PatchHeads, pieces: Sequence[Piece]) -> PlacementSums:
    return PlacementSums.of((image, heads(image)) for piece in pieces for image in sample.images(piece))
