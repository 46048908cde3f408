"""Runs the scoring stage: tasks read stored embeddings and write scores, and return only counts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.stored import EmbeddingFiles, Failure
from gric_ray.data.rows import UNLABELLED, Array, Batch
from gric_ray.detection.detector import Detector
from gric_ray.detection.verdicts.adaptation import Adaptation
from gric_ray.engine.cluster.progress import progress
from gric_ray.engine.cluster.reduce import DistributedRows
from gric_ray.engine.cluster.tasks import parallel_map_for, run_here_or_on_worker
from gric_ray.engine.stages.partitions import Partition
from gric_ray.results.failures import cause, write_failures
from gric_ray.results.layout import ERRORS_DIR, FolderLayout
from gric_ray.results.scores import GROUP, write_scores

PixelLookup = Callable[[Array], Mapping[str, Array]]  # from ids to each pixel method's scores of those images


@dataclass(frozen=True)
class ScoreCounts:
    """The counts of a scored set. `labelled` images have a class that the detector knows; `correct` ones got it."""

    scored: int = 0
    flagged: int = 0
    labelled: int = 0
    correct: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    adapted: int = 0  # how many were scored with an adaptation

    def __add__(self, other: "ScoreCounts") -> "ScoreCounts":
        return ScoreCounts(**{name: value + getattr(other, name) for name, value in vars(self).items()})


def score_sets(
    sets: Mapping[str, Sequence[Partition]],
    total: int,
    detector: Detector,
    layout: FolderLayout,
    from_pixels: Mapping[str, Callable[[EmbeddingFiles], PixelLookup]],
    adapted: Mapping[str, EmbeddingFiles],
) -> dict[str, ScoreCounts]:
    """Write a file of scores for each partition. The detector first tries to adapt to each set in `adapted`."""
    counts = dict.fromkeys(sets, ScoreCounts())

    def score_together(names: Sequence[str], adaptation: Adaptation | None) -> None:
        work = [
            (p, from_pixels[name](p.embeddings) if name in from_pixels else None) for name in names for p in sets[name]
        ]
        scored = parallel_map_for(total)(partial(_score, detector, adaptation, layout), work)
        for (partition, _), count in zip(work, scored, strict=True):
            counts[partition.set_name] += count

    with progress("Scoring", total, lambda: sum(count.scored for count in counts.values())):
        score_together([name for name in sets if name not in adapted], None)
        for name, embeddings in adapted.items():
            score_together(
                [name], run_here_or_on_worker(total, partial(detector.adaptation, DistributedRows(embeddings)))
            )
    return counts


def _score(
    detector: Detector, adaptation: Adaptation | None, layout: FolderLayout, work: tuple[Partition, PixelLookup | None]
) -> ScoreCounts:
    partition, from_pixels = work
    scored, named, failures = [], [], list[Failure]()
    for batch, failed in partition.embeddings.read():
        failures += failed
        named.append(batch.with_features(batch.features[:, :0].copy()))
        table = detector.score(batch.features, pixel_scores=from_pixels(batch.ids) if from_pixels else None)
        table = detector.adapted(table, batch.features, adaptation) if adaptation else table
        table = table.append_column("q_value", pa.nulls(len(table), pa.float64()))  # set once all p-values are known
        table = table.add_column(0, "label", pa.array(batch.labels, pa.string(), mask=batch.labels == UNLABELLED))
        scored.append(table.add_column(0, "id", pa.array(batch.ids, pa.string())))
    write_failures(layout.of_set(ERRORS_DIR, partition.set_name), failures, partition.number)
    causes = Counter(cause(reason) for _, reason in failures)
    if not sum(map(len, scored)):
        return ScoreCounts(failures=causes)
    table = pa.concat_tables(scored)
    table = table.append_column(GROUP, pa.nulls(len(table), pa.string()))
    for name, column in partition.columns.of(Batch.concatenate(named), partition.embeddings).items():
        table = table.append_column(name, column)
    write_scores(layout.scores_file(partition.set_name, partition.number), table)
    classes = pa.array(detector.labeller.labels if detector.labeller else [], pa.string())
    return ScoreCounts(
        scored=len(table),
        flagged=pc.sum(table["is_ood"]).as_py(),
        labelled=pc.sum(pc.is_in(table["label"], classes)).as_py(),
        correct=pc.sum(pc.equal(table["label"], table["predicted_label"]), min_count=0).as_py(),
        failures=causes,
        adapted=len(table) if adaptation else 0,
    )
