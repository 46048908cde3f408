"""`--copy-to`: copies the selected images in one of the formats, byte for byte, and resumes if it is cut short."""

import logging
from collections.abc import Callable
from functools import partial

from gric_ray.data.sources.kinds import SERVED
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.io.parallel import ParallelMap
from gric_ray.results.boxes.suspects import has_boxes
from gric_ray.results.export.class_folders import write_class_folders
from gric_ray.results.export.destination import INCOMPLETE, Destination
from gric_ray.results.export.detection.formats import DETECTION_FORMATS
from gric_ray.results.export.detection.writer import DetectionCopy
from gric_ray.results.export.parquet import ParquetShards
from gric_ray.results.export.same.writer import SameLayout
from gric_ray.results.export.samples import Tally
from gric_ray.results.export.selection import Selection
from gric_ray.results.export.shuffling import write_shards
from gric_ray.results.export.survey import Survey
from gric_ray.results.export.webdataset import WebDatasetShards

log = logging.getLogger(__name__)

Writer = Callable[[Destination, ParallelMap], Tally]

# Each prepares a format's writer, and refuses a selection that the format cannot hold.
FORMATS: dict[str, Callable[[Survey], Writer]] = {
    "folders": lambda survey: partial(write_class_folders, survey),
    "same": SameLayout.checked,
    "webdataset": lambda survey: partial(write_shards, WebDatasetShards.of, survey),
    "parquet": lambda survey: partial(write_shards, ParquetShards.of, survey),
    **{name: partial(DetectionCopy.checked, name) for name in DETECTION_FORMATS},
}


def copy_images(
    selection: Selection,
    root: str,
    format: str,
    parallel_map: ParallelMap,
    require_shared: Callable[[list[str]], None] = lambda _: None,
) -> int:
    """Copy the selected images into the folder `root`, and return how many there are.

    `require_shared` refuses local paths that the workers of `parallel_map` cannot see.
    """
    require_shared([selection.folder.root])
    for result in selection.sets:
        if result.record.kind == SERVED:
            raise InputError(f"the set {result.name} cannot be copied: a service keeps no files; list it with --to")
        result.images.locate({})  # this reads the listing's index once, and every task then gets it
    survey = Survey.of(selection, parallel_map)
    destination = Destination.checked(root, selection, tables.digest_of([survey.digest, format]))
    write = FORMATS[format](survey)
    if format not in ("same", *DETECTION_FORMATS) and any(map(has_boxes, selection.sets)):
        log.warning("--format %s copies the images without their boxes; same, yolo, coco and voc keep them.", format)
    destination.begin()
    try:
        require_shared([destination.url(INCOMPLETE)])
    except InputError:
        if not destination.resumes:
            files.remove(destination.url(INCOMPLETE))
        raise
    tally = write(destination, parallel_map)
    for note in survey.notes_on_left_out(tally.lost):
        log.warning(note)
    if tally.lost:
        raise InputError(
            f"{root} is incomplete: {tally.copied:,} images were copied and {tally.lost.total():,} could not, "
            f"such as {tally.first_lost}; bring them back and repeat this command, or run the job again first"
        )
    destination.finish()
    return tally.copied
