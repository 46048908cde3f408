"""Chooses the rows that an export lists, with decisions applied, and their columns."""

import functools
import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.findings import FINDINGS, KINDS
from gric_ray.data.rows import Array
from gric_ray.data.sources.base import Item
from gric_ray.data.sources.columns import PATH
from gric_ray.data.sources.walk import file_info
from gric_ray.detection.fitting.calibration import shortfall
from gric_ray.detection.verdicts.false_discovery import PValueCounts, Rule
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.results.boxes.decision_table import with_table
from gric_ray.results.boxes.decisions import BoxDecisionLog, Standing
from gric_ray.results.boxes.suspects import has_boxes
from gric_ray.results.decision_inputs import DecisionInput
from gric_ray.results.decision_tables import SET_DATE, Candidates, is_about_boxes
from gric_ray.results.decisions import RELABEL, REMOVE, DecisionLog, read_log
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.results.layout import AUDIT, SCORES, TRUSTED
from gric_ray.results.staleness import changed_embedding_sources, out_of_date, require_sound_audit
from gric_ray.settings import Settings
from gric_ray.wording import counted

log = logging.getLogger(__name__)

SPLIT = "split"

_NAMES = dict.fromkeys([PATH, "set", "id", "label"], pa.string())
_OF_FINDINGS = (
    "reason stray_score label_score suggested_label duplicate_group duplicate_score quality quality_score scene_group"
)
_COLUMNS = {
    SCORES: _NAMES | {"predicted_label": pa.string(), "ood_score": pa.float64(), "p_value": pa.float64()},
    AUDIT: _NAMES | {name: FINDINGS.field(name).type for name in _OF_FINDINGS.split()},
}


@dataclass
class LeftOut:
    """Counts the images of one set that a list of the kept ones does not have."""

    flagged: int = 0
    removed: int = 0
    labels: Counter[str | None] = field(default_factory=Counter)


@dataclass(frozen=True)
class Selection:
    """The flagged or the `kept` images of some sets of one `part`, which is scores or audit."""

    folder: ResultFolder
    part: str
    sets: Sequence[ResultSet]
    kept: bool
    kinds: Sequence[str]
    cuts: Mapping[str, float]  # the p-value up to which each scored set is flagged
    decided: Mapping[str, pa.Table]  # each set's standing decisions
    schema: pa.Schema
    box_decisions: Mapping[str, Standing]  # by set

    @classmethod
    def of(
        cls,
        path: str | os.PathLike[str],
        sets: Sequence[str] | None,
        kept: bool,
        kinds: Sequence[str] | None,
        false_alarm_rate: float | None,
        false_discovery_rate: float | None,
        decisions: str | os.PathLike[str] | None,
    ) -> Self:
        """Check an export's options, and warn of whatever in the folder is out of date."""
        folder, kinds = ResultFolder.finished(path), [kinds] if isinstance(kinds, str) else kinds or ()
        rates = Settings(false_alarm_rate=false_alarm_rate, false_discovery_rate=false_discovery_rate)
        if unknown := set(kinds) - KINDS.keys():
            raise InputError(f"unknown kind {min(unknown)!r}; choose from {', '.join(KINDS)}")
        part, results = _choose_sets(folder, sets, has_kinds=bool(kinds))
        if part == AUDIT and (false_alarm_rate or false_discovery_rate):
            raise InputError("an audit has no p-values, so it takes no rate; choose among its findings with --kind")
        for result in results if part == AUDIT and not folder.parent else ():
            require_sound_audit(folder.manifest, result.name)
        own, box_log = read_log(folder), BoxDecisionLog.read(folder)
        on_boxes = {result.name: box_log.about(result.images) for result in results}
        if decisions is not None and _is_table_on_boxes(url := files.normalise_path(decisions)):
            on_boxes, decisions = with_table(on_boxes, url, folder, list(folder.results[part].values())), None
        decided = _decided(DecisionLog.joined([own, _given(folder, part, decisions, own)]), results)
        for note in (*out_of_date(folder, results, own), *changed_embedding_sources(results), *_failures(results)):
            log.warning(note)
        columns = _COLUMNS[part] | ({SET_DATE: pa.string()} if any(r.record.date for r in results) else {})
        columns |= {"decision": pa.string()} if any(map(len, decided.values())) else {}
        cuts = _cuts(folder, results, rates) if part == SCORES else {}
        schema = pa.schema(columns | _own_columns(results))
        return cls(folder, part, results, kept, kinds, cuts, decided, schema, on_boxes)

    @property
    def score(self) -> str:
        """The column by which the list is sorted."""
        return "ood_score" if self.part == SCORES else KINDS[self.kinds[0] if self.kinds else "stray"].score

    @property
    def own_columns(self) -> list[str]:
        """The user's columns, which were carried along from the sources."""
        kept = {name for result in self.sets for name in result.record.columns} - {SPLIT if self.is_split else None}
        return [name for name in self.schema.names if name in kept]

    @property
    def is_split(self) -> bool:
        """Whether a copy has a part for each value of `split`, which a subclass adds. A kept column is no split."""
        return SPLIT in self.schema.names and type(self) is not Selection

    @property
    def is_pooled(self) -> bool:
        """Whether the images of several sets share a folder in a copy."""
        return self.is_split and len(self.sets) > 1

    def set_named(self, name: str) -> ResultSet:
        return next(result for result in self.sets if result.name == name)

    def keeps_flagged(self, result: ResultSet) -> bool:
        """Whether a set's flagged images are kept until someone decides on them, or names their kind.

        That holds after a box audit, since a copy of an image may be the one whose boxes were drawn well.
        """
        return self.kept and not self.kinds and has_boxes(result)

    def relabelled(self, result: ResultSet) -> list[tuple[Item, str]]:
        """Return the images that a decision gives another label than their source does, each with that label."""
        decided = self.decided[result.name]
        rows = decided.filter(pc.equal(decided["decision"], RELABEL)).select(["id", "label"]).to_pylist()
        labels = {row["id"]: row["label"] for row in rows}
        items = result.images.locate(dict.fromkeys(labels))
        return [(item, labels[id_]) for id_, item in items.items() if item.label != labels[id_]]

    def rows(self, result: ResultSet, left_out: LeftOut | None = None) -> Iterator[pa.Table]:
        """Yield a set's selected rows, a file at a time, and count the others in `left_out`."""
        standing = self.decided[result.name]
        for table in result.tables(self.schema.names if self.part == SCORES else None):
            said = standing.take(pc.index_in(table["id"], standing["id"].combine_chunks()))
            is_flagged = self._is_flagged(result.name, table) & (not self.keeps_flagged(result))
            # An image that was removed for whatever reason is no finding of the kind that was asked for.
            is_removed = pc.and_(pc.equal(said["decision"], REMOVE), is_flagged | self.kept | (not self.kinds))
            is_listed = pc.not_equal(pc.coalesce(is_removed, pa.array(is_flagged)), self.kept)
            if left_out:
                removed = pc.sum(is_removed, min_count=0).as_py()
                left_out.removed += removed
                left_out.flagged += len(table) - pc.sum(is_listed, min_count=0).as_py() - removed
                left_out.labels.update(table["label"].filter(pc.invert(is_listed)).to_pylist())
            yield self._as_exported(result, table.filter(is_listed), said.filter(is_listed))

    def _is_flagged(self, name: str, table: pa.Table) -> Array:
        if self.part == SCORES:
            return np.asarray(table["p_value"].to_numpy() <= self.cuts[name])
        if not self.kinds:
            return ~np.asarray(table["is_clean"])
        return np.asarray(np.any([KINDS[kind].among(table) for kind in self.kinds], axis=0))

    def _as_exported(self, result: ResultSet, table: pa.Table, said: pa.Table) -> pa.Table:
        columns, images = dict(zip(table.column_names, table.columns, strict=True)), result.images
        columns |= {"set": pa.repeat(result.name, len(table)), "decision": said["decision"]}
        columns[SET_DATE] = pa.repeat(result.record.date, len(table))
        is_relabelled = pc.equal(said["decision"], RELABEL).fill_null(False)
        columns["label"] = pc.if_else(is_relabelled, said["label"], table["label"])
        if images.has_own_files:
            columns[PATH] = pa.array(map(images.path_of, table["id"].to_pylist()), pa.string())
        elif PATH in columns:
            paths = pa.array((path and images.follow(path) for path in columns[PATH].to_pylist()), pa.string())
            columns[PATH] = pc.coalesce(paths, table["id"])
        else:
            columns[PATH] = table["id"]
        cells = [columns.get(field.name, pa.nulls(len(table))).cast(field.type) for field in self.schema]
        return pa.table(cells, schema=self.schema)


def _choose_sets(folder: ResultFolder, asked: Sequence[str] | None, *, has_kinds: bool) -> tuple[str, list[ResultSet]]:
    """Choose the part and its sets. Scores come first, unless they are only of trusted sets or kinds were asked for."""
    scores, audits = folder.results.get(SCORES, {}), folder.results.get(AUDIT, {})
    if has_kinds and not audits:
        raise InputError(f"--kind chooses among the findings of an audit, and {folder.root} holds none")
    checked = [name for name in scores if name not in TRUSTED]
    names = list(dict.fromkeys(asked or (audits if has_kinds else checked or audits or scores)))
    for part, results in ((SCORES, {} if has_kinds else scores), (AUDIT, audits)):
        if names and set(names) <= results.keys():
            return part, [results[name] for name in names]
    choices = ", ".join(scores) + ", or among its audited sets: " * bool(scores and audits) + ", ".join(audits)
    which = "scored" if scores or not audits else "audited"
    raise InputError(f"choose among the {which} sets of {folder.root}: {choices or 'it has none'}")


def _is_table_on_boxes(url: str) -> bool:
    return (file_info(url) or {}).get("type") == "file" and is_about_boxes(url)


def _given(folder: ResultFolder, part: str, path: str | os.PathLike[str] | None, own: DecisionLog) -> DecisionLog:
    """Read --decisions. A table's rows are newer than the folder's own, and so overrule them."""
    if path is None or files.normalise_path(path) in (folder.root, folder.layout.decisions):
        return DecisionLog.joined()
    first = [Candidates.of(result) for result in folder.results[part].values()]
    given, note = DecisionInput.at(path).resolve(folder, first, own)
    if note:
        log.warning(note)
    return given


def _decided(decisions: DecisionLog, results: Sequence[ResultSet]) -> dict[str, pa.Table]:
    found = {}
    for result in results:
        decided = decisions.about(result.images)
        found[result.name] = decided.standing
        if note := decisions.note_on_unused(result.images, decided):
            log.warning(note)
    return found


def _failures(results: Sequence[ResultSet]) -> Iterator[str]:
    for result in results:
        if failed := result.record.failed:
            yield f"{counted(failed, 'image')} of the set {result.name} failed. Failed images are in neither list."


def _cuts(folder: ResultFolder, results: Sequence[ResultSet], asked: Settings) -> dict[str, float]:
    detector = folder.manifest.run.detector
    assert detector, "a folder with scores has a detector"
    rate = asked.false_alarm_rate or detector.false_alarm_rate
    if message := shortfall(detector.calibration_images, rate):
        log.warning(message)

    def cut(result: ResultSet) -> float:
        stored = None if asked.false_alarm_rate else folder.manifest.scored[result.name].false_discovery_rate
        if (share := asked.false_discovery_rate or stored) is None:
            return float(rate)
        counts = (PValueCounts.of(table["p_value"].to_numpy()) for table in result.tables(["p_value"]))
        return Rule(rate, share).cut(functools.reduce(PValueCounts.merge, counts))

    return {result.name: cut(result) for result in results}


def _own_columns(results: Sequence[ResultSet]) -> dict[str, pa.DataType]:
    """Return the user's columns in these sets, with their types. One whose types do not agree becomes text."""
    types: dict[str, set[pa.DataType]] = {}
    for result in results:
        if result.record.columns:
            with tables.open_parquet(*next(iter(tables.parts(result.folder).items()))) as file:
                for column in filter(file.schema_arrow.names.__contains__, result.record.columns):
                    types.setdefault(column, set()).update({file.schema_arrow.field(column).type} - {pa.null()})
    return {column: some.pop() if len(some) == 1 else pa.string() for column, some in types.items()}
