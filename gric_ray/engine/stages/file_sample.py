"""Reads a sample of a set's images again, to measure how they were taken and stored."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from gric_ray.data.decoding.file_measures import FileMeasures, measure_file
from gric_ray.data.rows import hash_ids
from gric_ray.data.sources.base import Item
from gric_ray.detection.verdicts.changes import SAMPLE_FILES, FileSample
from gric_ray.engine.cluster import worker_warnings
from gric_ray.engine.cluster.tasks import parallel_map_for, run_here_or_on_worker
from gric_ray.errors import BadImageError, GricRayError, first_line
from gric_ray.io import tables
from gric_ray.results.folder import ResultSet
from gric_ray.results.images import ImageSet

_FILES_PER_TASK = 10


def sample_ids(result: ResultSet) -> list[str]:
    """Choose some of a scored set's images at random. Of a huge set, only evenly spaced files of scores are read."""
    parts, chosen = sorted(tables.parts(result.folder)), list[str]()
    for url in parts[:: 1 + len(parts) // SAMPLE_FILES]:
        ids = chosen + tables.read_table(url, ["id"])["id"].to_pylist()
        chosen = [ids[row] for row in np.argsort(hash_ids(ids))[:SAMPLE_FILES]]
    return chosen


def measure_sample(
    images: ImageSet, paths: Mapping[str, str | None], set_size: int, max_pixels: int
) -> FileSample | None:
    """Measure the images that `ImageSet.locate` finds for these `paths`. Returns None if none can be read any more."""
    try:
        found = run_here_or_on_worker(set_size, partial(images.locate, paths))
        items = sorted(found.values(), key=lambda item: (item.url, item.position))
        # One task takes all of a shard's images, since a compressed shard is read from its start.
        shards = [list(some) for _, some in itertools.groupby(items, lambda item: item.url)]
        step = _FILES_PER_TASK if images.has_own_files else 1
        work = (list(itertools.chain(*shards[at : at + step])) for at in range(0, len(shards), step))
        measures = list(itertools.chain(*parallel_map_for(set_size)(partial(_measure, images, max_pixels), work)))
    except (GricRayError, OSError) as error:  # a job on stored embeddings must work without their images
        worker_warnings.report(f"The files of {images.name} are not checked for changes: {first_line(error)}.")
        return None
    return FileSample.of(measures) if measures else None


def _measure(images: ImageSet, max_pixels: int, items: Sequence[Item]) -> list[FileMeasures]:
    measures = []
    for _, data in images.read(items):
        if isinstance(data, bytes):
            with contextlib.suppress(BadImageError):
                measures.append(measure_file(data, max_pixels, images.levels))
    return measures
