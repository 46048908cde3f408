"""Gathers the decisions that a job obeys: those on an audit that it reads, and those of --decisions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gric_ray.jobs.sources import InputSet
from gric_ray.results.decision_inputs import DecisionInput
from gric_ray.results.decision_tables import Candidates
from gric_ray.results.decisions import Decided, DecisionLog, read_log
from gric_ray.results.folder import ResultFolder
from gric_ray.results.images import ImageSet
from gric_ray.results.writer import FolderWriter


@dataclass(frozen=True)
class JobDecisions:
    """The decisions that bear on a job.

    `stored` are those of the output folder, and of the `linked` folders that its sets are taken from. `given` are those
    of --decisions, which named the folder or table `asked`.
    """

    stored: DecisionLog = field(default_factory=DecisionLog.joined)
    given: DecisionLog = field(default_factory=DecisionLog.joined)
    linked: tuple[ResultFolder, ...] = ()
    asked: DecisionInput | None = None

    def about(self, images: ImageSet) -> Decided:
        return DecisionLog.joined([self.stored, self.given]).about(images)

    def saved(self, writer: FolderWriter, sets: Mapping[str, InputSet]) -> "JobDecisions":
        """Store the given decisions on the output folder's sets there, so that its export and review obey them too."""
        if self.asked is None:
            return self
        # Matched again, since images that were just encoded can now be recognised by their bytes.
        given, stored, keys = _given(self.asked, sets, writer.folder, self.stored, self.linked)[0], self.stored, set()
        unknown = given.standing_keys - given.keys_also_in(stored)
        for images in (*(one.images for one in sets.values()), *(r.images for r in writer.folder.result_sets)):
            if len((new := given.about(images)).rows):
                earlier = stored.about(images)
                before, after = earlier.edits, (earlier + new).edits
                for row in new.rows.select(["id", "key"]).to_pylist():
                    if row["key"] in unknown or before.get(row["id"], ...) != after.get(row["id"], ...):
                        keys.add(row["key"])
        writer.add_decisions(writer.folder, added := given.with_keys(keys))
        return replace(self, stored=DecisionLog.joined([stored, added]), given=given)


def gather_decisions(
    asked: DecisionInput | None, sets: Mapping[str, InputSet], output: ResultFolder
) -> tuple[JobDecisions, str | None]:
    """Read the decisions that bear on these sets. Also returns a note on any rows of a table that match no image."""
    if not (asked or any(one.is_from_audit for one in sets.values())):
        return JobDecisions(), None
    roots = {one.link.root for one in sets.values() if one.link} - {output.root}
    linked = tuple(map(ResultFolder.open, sorted(roots)))
    stored = DecisionLog.joined(map(read_log, (output, *linked)))
    if not asked:
        return JobDecisions(stored, linked=linked), None
    given, note = _given(asked, sets, output, stored, linked)
    return JobDecisions(stored, given, linked, asked), note


def _given(
    asked: DecisionInput,
    sets: Mapping[str, InputSet],
    output: ResultFolder,
    stored: DecisionLog,
    linked: Sequence[ResultFolder],
) -> tuple[DecisionLog, str | None]:
    own = [Candidates(one.images, one.images.labels) for one in sets.values()]
    upstream = [Candidates.of(result) for folder in linked for result in folder.result_sets]
    return asked.resolve(output, own, stored, upstream)
