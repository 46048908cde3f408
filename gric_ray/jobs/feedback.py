"""--decisions: which of a job's images were reviewed, and the embeddings that its detector learns from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import Array, hash_ids
from gric_ray.data.sources.discovery import DiscoveredSet
from gric_ray.data.sources.walk import file_info
from gric_ray.detection.fitting.feedback import MOST_EXAMPLES, Feedback
from gric_ray.engine.cluster.reduce import DistributedRows
from gric_ray.engine.encode.model import check_compatible
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.reporting.similarity import fetch
from gric_ray.results.audits import read_findings
from gric_ray.results.decision_tables import Row, matched, read_decisions
from gric_ray.results.decisions import edits_of, standing_in
from gric_ray.results.finished import embeddings_of
from gric_ray.results.folder import Output, Record

Edits = dict[str, str | None]


@dataclass(frozen=True)
class Teaching:
    """`edits` are by the name of a set of the job."""

    edits: dict[str, Edits] = field(default_factory=dict)
    feedback: Feedback | None = None
    notes: tuple[str | None, ...] = ()

    def edited(self, name: str, embeddings: EmbeddingFiles) -> EmbeddingFiles:
        return replace(embeddings, edits={**embeddings.edits, **self.edits.get(name, {})})


@dataclass(frozen=True)
class Decisions:
    """As read before any work: a table's `typed` rows, or a folder's `stored` ones.

    `sets` are those of `folder` that they may speak of, apart from the job's own.
    """

    url: str
    folder: Output
    sets: Mapping[str, Record]
    typed: list[Row] | None
    stored: pa.Table | None

    @classmethod
    def at(cls, path: str, output: Output) -> "Decisions":
        url = files.normalise_path(path)
        is_result = (file_info(url) or {}).get("type") == "directory" and file_info(Output(url).state_file)
        folder = Output(url) if is_result else output
        sets = folder.state().get("sets", {}) | folder.state().get("audits", {})
        if not is_result:
            return cls(url, folder, sets, read_decisions(url), None)
        if not len(stored := standing_in(folder, sets)):
            raise InputError(f"{url} holds no decisions; make some with gric-ray review")
        return cls(url, folder, sets, None, stored)

    def teaching(
        self, found: Mapping[str, DiscoveredSet], own: Mapping[str, EmbeddingFiles], spec: EncoderSpec | None
    ) -> Teaching:
        rows, note = self.stored, None
        if self.typed is not None:
            earlier = {
                name for row in self.typed for name in self.sets if row.get("set", "").lower() in ("", name.lower())
            }
            sets = {name: embeddings_of(self.folder, name, self.sets[name]) for name in earlier - own.keys()} | dict(
                own
            )
            rows, note = matched(self.typed, _names(sets), self.url)
        assert rows is not None
        edits, removed, kept = dict[str, Edits](), [], []
        dimensions = next(iter(own.values())).dimensions
        for name in pc.unique(rows["set"]).to_pylist():
            some = edits_of(rows, name)
            if self.typed is not None and name in own:
                same, embeddings = [name], own[name]
            else:
                sources = (self.sets[name]["source"], self.folder.root, self.folder.folder("audit", name))
                same = [ours for ours, source in found.items() if source.url in sources]
                embeddings = own[same[0]] if same and not own[same[0]].is_filtered else self._embeddings(name, spec)
            if embeddings.dimensions != dimensions:
                raise InputError(f"the decisions in {self.url} are on embeddings of another model")
            edits |= dict.fromkeys(same, some)
            no_lesson = self._removed_for_other_reasons(name, some)
            removed.append(_vectors(embeddings, [i for i, edit in some.items() if edit is None and i not in no_lesson]))
            kept.append(_vectors(embeddings, [id_ for id_, edit in some.items() if edit is not None]))
        feedback = Feedback.of(np.concatenate(removed), np.concatenate(kept))
        said = f"{len(rows):,} decisions give {len(feedback.removed)} removed and {len(feedback.kept)} kept examples."
        return Teaching(edits, feedback, (note, said))

    def _embeddings(self, name: str, spec: EncoderSpec | None) -> EmbeddingFiles:
        if spec and (theirs := self.folder.encoder()):
            check_compatible(spec, theirs, f"What was reviewed in {self.folder.root}")
        return embeddings_of(self.folder, name, self.sets[name])

    def _removed_for_other_reasons(self, name: str, edits: Edits) -> set[str]:
        """A copy, or an image with a wrong label, looks like those that belong: its removal teaches nothing."""
        ids, found = pa.array(list(edits), pa.string()), set[str]()
        for table in read_findings(self.folder, name, ["id", "is_stray", "is_wrong_label", "duplicate_group"]):
            is_usual = pc.and_not(
                pc.or_(table["is_wrong_label"], pc.is_valid(table["duplicate_group"])), table["is_stray"]
            )
            found.update(table["id"].filter(pc.and_(is_usual, pc.is_in(table["id"], ids))).to_pylist())
        return found


def _names(sets: Mapping[str, EmbeddingFiles]) -> Iterator[tuple[str, pa.Table]]:
    for name, embeddings in sets.items():
        for batch, _ in embeddings.read(features=False):
            yield name, pa.table({"id": pa.array(batch.ids, pa.string()), "label": pa.array(batch.labels, pa.string())})


def _vectors(embeddings: EmbeddingFiles, ids: list[str]) -> Array:
    if not ids:
        return np.zeros((0, embeddings.dimensions), np.float32)
    some = frozenset(ids[at] for at in np.argsort(hash_ids(ids))[:MOST_EXAMPLES])
    return fetch(DistributedRows(replace(embeddings, only_ids=some)), some).features
