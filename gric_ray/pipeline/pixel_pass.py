"""For a detector that goes back to the pixels (odin): a second encoding pass, with its own checkpoint."""

import copy
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from gric_ray.detector import Detector
from gric_ray.detectors import needs_pixels
from gric_ray.pipeline.encode import Encoding, encode_sets
from gric_ray.pipeline.score import PixelScores
from gric_ray.pipeline.sets import ImageSet
from gric_ray.sources import stored_embeddings
from gric_ray.storage.checkpoint import Checkpoint
from gric_ray.storage.detector_files import digest
from gric_ray.storage.output import Output


def score_pixels(
    sets: Sequence[ImageSet], detector: Detector, encoding: Encoding, output: Output
) -> dict[str, PixelScores]:
    """By set and detector, one score an image."""
    scores: dict[str, PixelScores] = {image_set.name: {} for image_set in sets}
    for name in filter(needs_pixels, detector.methods):
        method = detector.methods[name]
        folder = f"pixel_scores/{digest(method)}"
        targets = [
            # A copy, so that the set's counts stay those of its embeddings.
            (copy.copy(image_set), encoding.checkpoint(output, image_set.name, within=folder))
            for image_set in sets
            if image_set.listing is not None
        ]
        encode_sets(targets, replace(encoding, pixel_method=method))
        for image_set, checkpoint in targets:
            scores[image_set.name][name] = _read(checkpoint)
    return scores


def _read(checkpoint: Checkpoint) -> pa.Table:
    batches = stored_embeddings(checkpoint.embeddings).reduce(lambda batch: [batch], operator.add)
    ids, scores = np.concatenate([b.ids for b in batches]), np.concatenate([b.features[:, 0] for b in batches])
    return pa.table({"id": pa.array(ids, pa.string()), "score": scores})
