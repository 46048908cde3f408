"""Checks that an export can be written in its sources' layouts, and then writes it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from gric_ray.io.parallel import ParallelMap
from gric_ray.results.export.destination import Destination
from gric_ray.results.export.same import containers
from gric_ray.results.export.same.loose import copy_loose_files
from gric_ray.results.export.same.loose_source import LooseSource
from gric_ray.results.export.same.other_files import copy_other_files
from gric_ray.results.export.same.source import SetSource, refuse
from gric_ray.results.export.samples import Tally
from gric_ray.results.export.survey import Survey
from gric_ray.wording import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SameLayout:
    survey: Survey
    loose: Sequence[LooseSource]
    packed: Sequence[SetSource]

    @classmethod
    def checked(cls, survey: Survey) -> Self:
        """Look at each source, and refuse the export before anything is written if a layout cannot hold it."""
        selection = survey.selection
        sources = [SetSource.of(selection, result) for result in selection.sets]
        labels = {label for source in sources for one in source.decided.values() for label in one.edits.labels}
        loose = [LooseSource.checked(source, labels) for source in sources if source.result.images.has_own_files]
        packed = [source for source in sources if not source.result.images.has_own_files]
        for source in packed:
            containers.require_known_labels(source)
        forms = {one.source.name: one.form for one in loose}
        forms |= {one.name: (one.result.images.set_version.kind, one.result.images.class_names) for one in packed}
        first, *rest = forms
        if selection.is_pooled and (other := next((name for name in rest if forms[name] != forms[first]), None)):
            refuse(f"a split pools the sets {first} and {other}, which differ in layout or in their classes' numbers")
        return cls(survey, loose, packed)

    def __call__(self, destination: Destination, parallel_map: ParallelMap) -> Tally:
        sources = [(one.source, one.rewritten) for one in self.loose] + [(one, set()) for one in self.packed]
        others = {one.name: copy_other_files(one, rewritten, destination, parallel_map) for one, rewritten in sources}
        total = copy_loose_files(self.loose, others, self.survey, destination, parallel_map)
        for source in self.packed:
            total.add(containers.copy_containers(source, destination, parallel_map))
        for source in (one.source for one in self.loose):
            if source.annotated:
                source.annotated.report(source.decided)
        for name, found in others.items():
            if found.skipped:
                log.warning(
                    "The copy leaves out %s of the set %s, such as %s, which would bring back old images or splits.",
                    *(counted(found.skipped, "other file"), name, found.first_skipped),
                )
        if table := next(filter(None, (some.old_table for some in others.values())), total.old_table):
            log.warning(
                "Tables that are not the source's annotations, such as %s, were copied as they are. "
                "They still describe the images that were left out or relabelled.",
                table,
            )
        return total
