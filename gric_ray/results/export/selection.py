"""Which rows of a result an export lists, and with which columns."""

import functools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.findings import FINDINGS, KINDS
from gric_ray.data.rows import Array
from gric_ray.data.sources import file_lists
from gric_ray.data.sources.columns import PATH
from gric_ray.data.sources.loose_files import LooseFiles, path_of
from gric_ray.detection.fitting.calibration import shortfall
from gric_ray.detection.verdicts.false_discovery import PValueCounts, Rule
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.results import decisions
from gric_ray.results.decision_tables import matched, read_decisions
from gric_ray.results.finished import imaged_set, own_columns, root_of
from gric_ray.results.folder import AUDIT, SCORES, TRUSTED, Output, Record, scored
from gric_ray.settings import Settings

log = logging.getLogger(__name__)

_NAMES = dict.fromkeys([PATH, "set", "id", "label"], pa.string())
_OF_FINDINGS = "reason stray_score label_score suggested_label duplicate_group duplicate_score quality quality_score"
_COLUMNS = {
    SCORES: _NAMES | {"predicted_label": pa.string(), "ood_score": pa.float64(), "p_value": pa.float64()},
    AUDIT: _NAMES | {name: FINDINGS.field(name).type for name in _OF_FINDINGS.split()},
}


@dataclass(frozen=True)
class Selection:
    """`part` is scores or audit. `cuts` are the p-values up to which each scored set is flagged."""

    output: Output
    part: str
    records: Mapping[str, Record]
    kept: bool
    kinds: Sequence[str]
    cuts: Mapping[str, float]
    decided: pa.Table
    schema: pa.Schema

    @classmethod
    def of(
        cls,
        folder: str | os.PathLike[str],
        sets: Sequence[str] | None,
        kept: bool,
        kinds: Sequence[str] | None,
        false_alarm_rate: float | None,
        false_discovery_rate: float | None,
        table: str | os.PathLike[str] | None,
    ) -> Self:
        output, kinds = Output.at(folder), [kinds] if isinstance(kinds, str) else kinds or ()
        run, asked = (
            output.run(),
            Settings(false_alarm_rate=false_alarm_rate, false_discovery_rate=false_discovery_rate),
        )
        if unknown := set(kinds) - KINDS.keys():
            raise InputError(f"unknown kind {min(unknown)!r}; choose from {', '.join(KINDS)}")
        part, records = _sets(output, run, sets, has_kinds=bool(kinds))
        if part == AUDIT and (false_alarm_rate or false_discovery_rate):
            raise InputError("an audit has no p-values, so it takes no rate; choose among its findings with --kind")
        for name, record in records.items():
            if failed := record["failed"]:
                log.warning("%s images of the set %s failed, and are in neither list.", f"{failed:,}", name)
        decided = _decided(output, run, part, records, table)
        columns = _COLUMNS[part] | ({"decision": pa.string()} if len(decided) else {})
        schema = pa.schema(columns | {field.name: field.type for field in own_columns(output, part, records)})
        cuts = _cuts(output, run, records, asked) if part == SCORES else {}
        return cls(output, part, records, kept, kinds, cuts, decided, schema)

    @property
    def score(self) -> str:
        return "ood_score" if self.part == SCORES else KINDS[self.kinds[0] if self.kinds else "stray"].score

    def rows(self, name: str) -> Iterator[pa.Table]:
        """A file's worth at a time."""
        home, home_name, record = imaged_set(self.output, name, self.records[name])
        has_files, listed = record["kind"] == LooseFiles.name, record["source"].lower().endswith(file_lists.SUFFIXES)
        root = root_of(home, home_name, record) if has_files else ""
        own = self.decided.filter(pc.equal(self.decided["set"], name))
        for table in tables.read_parts(
            self.output.folder(self.part, name), self.schema.names if self.part == SCORES else None
        ):
            said = own.take(pc.index_in(table["id"], own["id"].combine_chunks()))
            is_flagged = self._is_flagged(name, table)
            # An image that was removed for whatever reason is no finding of the kind that was asked for.
            is_removed = pc.and_(
                pc.equal(said["decision"], decisions.REMOVE), is_flagged | self.kept | (not self.kinds)
            )
            is_listed = pc.not_equal(pc.coalesce(is_removed, pa.array(is_flagged)), self.kept)
            table, said = table.filter(is_listed), said.filter(is_listed)
            columns = dict(zip(table.column_names, table.columns, strict=True))
            columns |= {"set": pa.repeat(name, len(table)), "decision": said["decision"]}
            columns["label"] = pc.if_else(
                pc.equal(said["decision"], decisions.RELABEL).fill_null(False), said["label"], table["label"]
            )
            if has_files:
                columns[PATH] = pa.array(
                    (path_of(root, i, listed=listed) for i in table["id"].to_pylist()), pa.string()
                )
            else:
                columns[PATH] = pc.coalesce(columns.get(PATH, table["id"]), table["id"])
            cells = [columns.get(field.name, pa.nulls(len(table))).cast(field.type) for field in self.schema]
            yield pa.table(cells, schema=self.schema)

    def _is_flagged(self, name: str, table: pa.Table) -> Array:
        if self.part == SCORES:
            return np.asarray(table["p_value"].to_numpy() <= self.cuts[name])
        if not self.kinds:
            return ~np.asarray(table["is_clean"])
        return np.asarray(np.any([KINDS[kind].among(table) for kind in self.kinds], axis=0))


def _sets(
    output: Output, run: Record, asked: Sequence[str] | None, *, has_kinds: bool
) -> tuple[str, dict[str, Record]]:
    """Scores come first, unless they are only of trusted sets or kinds were asked for."""
    scores, audits = scored(run["sets"]), run.get("audits", {})
    if has_kinds and not audits:
        raise InputError(f"--kind chooses among the findings of an audit, and {output.root} holds none")
    checked = [name for name in scores if name not in TRUSTED]
    names = list(asked or (audits if has_kinds else checked or audits or scores))
    for part, records in ((SCORES, {} if has_kinds else scores), (AUDIT, audits)):
        if names and set(names) <= records.keys():
            return part, {name: records[name] for name in names}
    choices = ", ".join(scores) + ", or among its audited sets: " * bool(scores and audits) + ", ".join(audits)
    which = "scored" if scores or not audits else "audited"
    raise InputError(f"choose among the {which} sets of {output.root}: {choices or 'it has none'}")


def _cuts(output: Output, run: Record, records: Mapping[str, Record], asked: Settings) -> dict[str, float]:
    rate = asked.false_alarm_rate or run["detector"]["false_alarm_rate"]
    if message := shortfall(run["detector"]["calibration_images"], rate):
        log.warning(message)

    def cut(name: str) -> float:
        stored = None if asked.false_alarm_rate else records[name].get("false_discovery_rate")
        if (share := asked.false_discovery_rate or stored) is None:
            return float(rate)
        tallies = (PValueCounts.of(part["p_value"].to_numpy()) for part in output.scores(name, ["p_value"]))
        return Rule(rate, share).cut(functools.reduce(PValueCounts.merge, tallies))

    return {name: cut(name) for name in records}


def _decided(
    output: Output, run: Record, part: str, records: Mapping[str, Record], path: str | os.PathLike[str] | None
) -> pa.Table:
    """A table's rows come first, and so overrule the folder's."""
    stored = decisions.standing_in(output, records)
    if path is None or (url := files.normalise_path(path)) == output.root:
        return stored
    every = (
        (name, table)
        for name in (scored(run["sets"]) if part == SCORES else run["audits"])
        for table in tables.read_parts(output.folder(part, name), ["id", "label"])
    )
    typed, note = matched(read_decisions(url), every, url)
    if note:
        log.warning(note)
    return pa.concat_tables([typed, stored])
