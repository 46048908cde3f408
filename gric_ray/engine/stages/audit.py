"""Runs the audit stage: finds copies so that they count once, fits an ensemble on a sample, and judges each image."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.duplicate_groups import MEMBER, choose_best_copies, members_of
from gric_ray.auditing.ensemble import FoldEnsemble
from gric_ray.auditing.findings import (
    count_findings,
    name_in_findings,
    own_findings,
    score_images,
    with_copies,
    with_decisions,
)
from gric_ray.auditing.label_report import LabelReport, PredictionCounts
from gric_ray.auditing.quality import QualityBaseline
from gric_ray.data.decoding.image_stats import STATS_COLUMN, unpack_stats
from gric_ray.data.embeddings.stored import among
from gric_ray.data.rows import UNLABELLED, Array, Batch, Grouping, hash_ids
from gric_ray.detection.fitting.feedback import Feedback
from gric_ray.detection.fitting.folds import POOL_ROWS, SAMPLE_ROWS
from gric_ray.detection.fitting.priors import Priors
from gric_ray.engine.cluster.tasks import parallel_map_for
from gric_ray.engine.stages.duplicate_search import DuplicateSearch
from gric_ray.engine.stages.partitions import Partition
from gric_ray.io import tables
from gric_ray.results.failures import cause, write_failures
from gric_ray.results.layout import ERRORS_DIR, FolderLayout
from gric_ray.settings import Settings

_ROWS_PER_CLASS, _STATS_PER_SET = 25, 2000


@dataclass(frozen=True)
class AuditCounts:
    """The counts of an audited set. `counts` are by kind of finding, and include `audited` and `clean`."""

    counts: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    has_pixels: bool = False
    label_report: LabelReport | None = None


@dataclass(frozen=True)
class AuditStage:
    """Call `find_copies` and then `judge`. They may run in different processes, and keep a few numbers a copy."""

    partitions: Sequence[Partition]
    layout: FolderLayout

    @property
    def rows(self) -> int:
        return sum(partition.embeddings.rows for partition in self.partitions)

    def find_copies(self) -> None:
        """Search for duplicates, and leave their groups in the work folder."""
        tables.remove_parts(self.layout.work)
        members = members_of(DuplicateSearch(self.layout.work, parallel_map_for(self.rows)).links(self.partitions))
        tables.remove_parts(self.layout.work)
        tables.write_table(self._work("members"), pa.table({name: members[name] for name in MEMBER.names or ()}))

    def judge(
        self,
        labels: Counter[str],
        priors: Priors | None,
        settings: Settings,
        groupings: Mapping[str, Grouping | None],
        feedback: Feedback | None,
    ) -> tuple[dict[str, AuditCounts], bool]:
        """Write the findings, and return each set's counts and whether there were enough images for an ensemble.

        Without `priors`, no ensemble is fitted, so that only copies and picture quality are judged.
        """
        parallel_map, task_stage = parallel_map_for(self.rows), replace(self, partitions=())
        members = tables.read_table(self._work("members"))
        keys = members["key"].to_numpy()
        work = [(partition, _own(members, partition.span(keys))) for partition in self.partitions]
        sample, grouping, baselines = self._sample(
            work, Counter() if priors is None else labels, settings.seed, groupings
        )
        ensemble = None if priors is None else FoldEnsemble.fit(sample, priors, settings, grouping, feedback)
        del sample

        examined = list(parallel_map(partial(task_stage._examine, ensemble, baselines), work))
        copies = choose_best_copies(pa.concat_tables(ranked for ranked, _ in examined))
        results = {name: AuditCounts(has_pixels=bool(some.limits.any())) for name, some in baselines.items()}
        finished = parallel_map(
            task_stage._finish, ((partition, _own(copies, partition.span(keys))) for partition in self.partitions)
        )
        predictions = dict.fromkeys(results, PredictionCounts())
        for partition, (_, failures), (counts, predicted) in zip(self.partitions, examined, finished, strict=True):
            results[partition.set_name].counts.update(counts)
            results[partition.set_name].failures.update(failures)
            predictions[partition.set_name] += predicted
        if ensemble:
            rate = ensemble.label_model.error_rate
            results = {name: replace(one, label_report=predictions[name].report(rate)) for name, one in results.items()}
        tables.remove_parts(self.layout.work)
        return results, ensemble is not None

    def _work(self, *name: object) -> str:
        return tables.part_url(self.layout.work, name)

    def _sample(
        self,
        work: Sequence[tuple[Partition, pa.Table]],
        labels: Counter[str],
        seed: int,
        groupings: Mapping[str, Grouping | None],
    ) -> tuple[Batch, Grouping | None, dict[str, QualityBaseline]]:
        """Draw the ensemble's sample: distinct, readable images, with more of each rare class. Its ids are row keys.

        Also returns its grouping, and what each set's images usually look like. Without `labels` the sample is empty.
        """
        later_copies = sum(int(pc.sum(pc.not_equal(own["key"], own["group"]), min_count=0).as_py()) for _, own in work)
        fair, each = (
            SAMPLE_ROWS / max(self.rows - later_copies, 1),
            min(_ROWS_PER_CLASS, (POOL_ROWS // 2) / max(len(labels), 1)),
        )
        chances = {label: max(fair, each / count) for label, count in labels.items()}
        sizes = sum((Counter({partition.set_name: partition.embeddings.rows}) for partition, _ in work), Counter[str]())
        drawn = list(parallel_map_for(self.rows)(partial(_draw, chances, sizes, seed), work))
        image_stats, groups = dict[str, Array](), dict[int, str]()
        for name in groupings:
            own = [some for (partition, _), some in zip(work, drawn, strict=True) if partition.set_name == name]
            image_stats[name] = np.concatenate([some for *_, some in own])
            if grouping := groupings[name]:
                named = grouping(Batch.concatenate([rows for rows, *_ in own]))
                groups |= zip(np.concatenate([keys for _, keys, _ in own]).tolist(), named, strict=True)
        baselines = {name: QualityBaseline.of(some) for name, some in image_stats.items()}
        readable = [
            Batch(keys, rows.labels, rows.features)[~baselines[partition.set_name].are_unreadable(_stats(rows))]
            for (partition, _), (rows, keys, _) in zip(work, drawn, strict=True)
        ]
        return Batch.concatenate(readable), partial(_named_groups, groups) if groups else None, baselines

    def _examine(
        self, ensemble: FoldEnsemble | None, baselines: Mapping[str, QualityBaseline], work: tuple[Partition, pa.Table]
    ) -> tuple[pa.Table, Counter[str]]:
        """Store each image's own findings. Returns the columns that rank the images with copies, and the failures."""
        partition, members = work
        rows, failures = partition.read()
        write_failures(self.layout.of_set(ERRORS_DIR, partition.set_name), failures, partition.number)
        keys, places = partition.keys(len(rows)), _places(members)
        keys[places] = members["group"].to_numpy()
        audit_scores = score_images(ensemble, Batch(keys, rows.labels, rows.features))
        own = own_findings(rows, audit_scores, _stats(rows), baselines[partition.set_name])
        tables.write_table(self._work("own", partition.number), own)
        theirs = partition.columns.of(rows, partition.embeddings)
        tables.write_table(self._work("theirs", partition.number), pa.table({"id": own["id"]} | theirs))
        copies = own.take(places)
        ranked = {name: members[name] for name in members.column_names}
        ranked |= {name: copies[name] for name in ("id", "label", "faults", "bytes")}
        ranked |= {
            "is_removed": among(np.asarray(copies["id"]), partition.removed),
            "set": pa.repeat(partition.set_name, len(copies)),
            "pixels": pc.multiply(copies["width"], copies["height"]),
        }
        return pa.table(ranked), Counter(cause(reason) for _, reason in failures)

    def _finish(self, work: tuple[Partition, pa.Table]) -> tuple[Counter[str], PredictionCounts]:
        """Add the duplicate findings, the decisions and the user's columns, and write a partition's file."""
        partition, copies = work
        own = tables.read_table(self._work("own", partition.number))
        aligned = copies.take(pc.index_in(pa.array(partition.keys(len(own))), copies["key"]))
        kept = [id_ for id_, edit in partition.embeddings.edits.items() if edit is not None]
        findings = with_decisions(with_copies(own, aligned, partition.set_name), kept, partition.removed)
        theirs = tables.read_table(self._work("theirs", partition.number))
        for name in theirs.column_names[1:]:
            findings = findings.append_column(name_in_findings(name), theirs[name])
        tables.write_table(self.layout.findings_file(partition.set_name, partition.embeddings), findings)
        return count_findings(findings), PredictionCounts.of(findings, own["is_confident"])


def _own(table: pa.Table, span: slice) -> pa.Table:
    """Copy a span of rows, since a slice would take the whole table along to its task."""
    return table.take(np.arange(span.start, span.stop))


def _stats(rows: Batch) -> Array:
    assert rows.columns is not None
    return unpack_stats(rows.columns[STATS_COLUMN])


def _places(members: pa.Table) -> Array:
    return np.asarray(members["key"].to_numpy() & 0xFFFFFFFF)


def _named_groups(groups: Mapping[int, str], rows: Batch) -> Array:
    return np.array([groups.get(key, UNLABELLED) for key in rows.ids.tolist()], dtype=object)


def _draw(
    chances: Mapping[str, float], sizes: Mapping[str, int], seed: int, work: tuple[Partition, pa.Table]
) -> tuple[Batch, Array, Array]:
    """Sample a partition. Returns rows for the ensemble, their keys, and image statistics for the set's baseline."""
    partition, members = work
    rows = partition.read()[0]
    assert rows.columns is not None
    draws = hash_ids(f"{seed} {id_}" for id_ in rows.ids) / 2.0**64
    image_stats = unpack_stats(rows.columns[STATS_COLUMN].filter(draws < _STATS_PER_SET / sizes[partition.set_name]))
    draws[_places(members)[members["key"].to_numpy() != members["group"].to_numpy()]] = np.inf
    draws[among(rows.ids, partition.removed)] = np.inf
    drawn = np.flatnonzero(draws < np.array([chances.get(label, bool(chances)) for label in rows.labels]))
    return (
        replace(rows, columns=rows.columns.select([STATS_COLUMN]))[drawn],
        partition.keys(len(rows))[drawn],
        image_stats[image_stats["width"] > 0],
    )
