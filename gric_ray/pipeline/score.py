"""The scoring pass: Ray Data tasks read stored embeddings and write scores, and return only counts."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray
import ray.data

from gric_ray.detector import Detector
from gric_ray.fitting.rows import UNLABELLED, Array, Batch
from gric_ray.pipeline.progress import progress
from gric_ray.pipeline.reduce import divide
from gric_ray.pipeline.sets import ImageSet
from gric_ray.storage import tables
from gric_ray.storage.checkpoint import cause, write_failures
from gric_ray.storage.embeddings import EmbeddingFiles, Failure
from gric_ray.storage.output import FORMAT, Output

_ROWS_A_FILE = 16_384

PixelScores = dict[str, pa.Table]  # by detector: id, score


@dataclass(frozen=True)
class _Share:
    set_name: str
    embeddings: EmbeddingFiles


def score_sets(
    sets: Sequence[ImageSet], detector: Detector, output: Output, pixel_scores: dict[str, PixelScores]
) -> dict[str, Counter[str]]:
    """For each set, how many images were scored, flagged, labelled with a known class, and given that class."""
    shares = [_Share(s.name, share) for s in sets if s.embeddings for share in divide(s.embeddings, _ROWS_A_FILE)]
    shared = [ray.put(value) for value in (shares, detector, pixel_scores)]
    dataset = ray.data.from_blocks([pa.table({"share": [number]}) for number in range(len(shares))])
    dataset = dataset.map_batches(_score_share, fn_args=[shared, output], batch_size=1, batch_format="pyarrow")

    by_name = {image_set.name: image_set for image_set in sets}
    counts = {name: Counter[str]() for name in by_name}
    total = sum(image_set.usable for image_set in sets)
    with progress("Scoring", total, lambda: sum(count["scored"] for count in counts.values())):
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for report in batch.to_pylist():
                counts[report["set"]].update(json.loads(report["counts"]))
                by_name[report["set"]].failures.update(json.loads(report["failures"]))
    return counts


def _score_share(row: pa.Table, shared: list[ray.ObjectRef], output: Output) -> pa.Table:
    (shares, detector, pixel_scores), number = ray.get(shared), row["share"][0].as_py()
    share: _Share = shares[number]
    scored, failures = [], list[Failure]()
    for batch, failed in share.embeddings.read():
        failures += failed
        scored.append(score_table(batch, detector, pixel_scores.get(share.set_name, {})))
    write_failures(output.folder("errors", share.set_name), failures, number)

    counts = {}
    if sum(map(len, scored)):
        table = pa.concat_tables(scored).replace_schema_metadata({"gric_ray.format": str(FORMAT)})
        tables.write_table(tables.part_url(output.folder("scores", share.set_name), [number]), table)
        classes = pa.array(detector.labeller.labels if detector.labeller else [], pa.string())
        counts = {
            "scored": len(table),
            "flagged": pc.sum(table["is_ood"]).as_py(),
            "labelled": pc.sum(pc.is_in(table["label"], classes)).as_py(),
            "correct": pc.sum(pc.equal(table["label"], table["predicted_label"]), min_count=0).as_py(),
        }
    causes = Counter(cause(reason) for _, reason in failures)
    return pa.table({"set": [share.set_name], "counts": [json.dumps(counts)], "failures": [json.dumps(causes)]})


def score_table(batch: Batch, detector: Detector, pixel_scores: PixelScores) -> pa.Table:
    from_pixels = {name: look_up(table, batch.ids) for name, table in pixel_scores.items()}
    table = detector.score(batch.features, pixel_scores=from_pixels)
    table = table.add_column(0, "label", pa.array(batch.labels, pa.string(), mask=batch.labels == UNLABELLED))
    return table.add_column(0, "id", pa.array(batch.ids, pa.string()))


def look_up(scores: pa.Table, ids: Array) -> Array:
    """An image that failed on the way back to its pixels gets the score of no confidence at all."""
    rows = pc.index_in(pa.array(ids, pa.string()), scores["id"])
    return np.asarray(scores["score"].take(rows).fill_null(0.0), dtype=np.float64)
