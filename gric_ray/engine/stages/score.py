"""The scoring stage: tasks read stored embeddings and write scores, and return only counts."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.stored import EmbeddingFiles, Failure, partitions_of
from gric_ray.data.rows import UNLABELLED, Array, Batch
from gric_ray.data.sources.columns import Columns
from gric_ray.detection.detector import Detector
from gric_ray.detection.verdicts.adaptation import Adaptation
from gric_ray.engine.cluster.progress import progress
from gric_ray.engine.cluster.reduce import DistributedRows
from gric_ray.engine.cluster.tasks import parallel_map_for, run_here_or_on_worker
from gric_ray.results.failures import cause, write_failures
from gric_ray.results.folder import Output
from gric_ray.results.scores import GROUP, scores_url, write_scores

# For scores that no embedding gives: from a share of a set to what finds them, by detector, for some of its ids.
Given = Callable[[EmbeddingFiles], Callable[[Array], Mapping[str, Array]]]


@dataclass(frozen=True)
class Scored:
    """`labelled` images have a class that the detector knows, and `correct` ones were given it."""

    scored: int = 0
    flagged: int = 0
    labelled: int = 0
    correct: int = 0
    failures: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Scored") -> "Scored":
        return Scored(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True)
class _Share:
    set_name: str
    number: int
    embeddings: EmbeddingFiles
    columns: Columns
    given: Callable[[Array], Mapping[str, Array]] | None


def score_sets(
    sets: Mapping[str, EmbeddingFiles],
    total: int,
    detector: Detector,
    output: Output,
    given: Mapping[str, Given],
    adapted: Collection[str],
    columns: Mapping[str, Columns],
) -> dict[str, Scored]:
    def partitions(name: str) -> list[_Share]:
        some = enumerate(partitions_of(columns[name].beside(sets[name])))
        return [
            _Share(name, number, partition, columns[name], given[name](partition) if name in given else None)
            for number, partition in some
        ]

    counts = dict.fromkeys(sets, Scored())
    turns = [[name for name in sets if name not in adapted], *([name] for name in adapted)]
    with progress("Scoring", total, lambda: sum(count.scored for count in counts.values())):
        for number, names in enumerate(turns):
            adaptation = (
                run_here_or_on_worker(total, partial(detector.adaptation, DistributedRows(sets[names[0]])))
                if number
                else None
            )
            work, score = (
                [partition for name in names for partition in partitions(name)],
                partial(_score, detector, adaptation, output),
            )
            for partition, scored in zip(work, parallel_map_for(total)(score, work), strict=True):
                counts[partition.set_name] += scored
    return counts


def _score(detector: Detector, adaptation: Adaptation | None, output: Output, partition: _Share) -> Scored:
    scored, named, failures = [], [], list[Failure]()
    for batch, failed in partition.embeddings.read():
        failures += failed
        named.append(batch.with_features(batch.features[:, :0].copy()))
        table = detector.score(batch.features, pixel_scores=partition.given(batch.ids) if partition.given else None)
        table = detector.adapted(table, batch.features, adaptation) if adaptation else table
        table = table.append_column("q_value", pa.nulls(len(table), pa.float64()))  # once all p-values are known
        table = table.add_column(0, "label", pa.array(batch.labels, pa.string(), mask=batch.labels == UNLABELLED))
        scored.append(table.add_column(0, "id", pa.array(batch.ids, pa.string())))
    write_failures(output.folder("errors", partition.set_name), failures, partition.number)
    causes = Counter(cause(reason) for _, reason in failures)
    if not sum(map(len, scored)):
        return Scored(failures=causes)
    table = pa.concat_tables(scored)
    table = table.append_column(GROUP, pa.nulls(len(table), pa.string()))
    for name, column in partition.columns.of(Batch.concatenate(named), partition.embeddings).items():
        table = table.append_column(name, column)
    write_scores(scores_url(output, partition.set_name, partition.number), table)
    classes = pa.array(detector.labeller.labels if detector.labeller else [], pa.string())
    return Scored(
        scored=len(table),
        flagged=pc.sum(table["is_ood"]).as_py(),
        labelled=pc.sum(pc.is_in(table["label"], classes)).as_py(),
        correct=pc.sum(pc.equal(table["label"], table["predicted_label"]), min_count=0).as_py(),
        failures=causes,
    )
