"""Scores the boxes of a piece, keeps the scores in the work folder, and turns them into findings."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from gric_ray.auditing.boxes.crop_choice import Doubts
from gric_ray.auditing.boxes.findings import BOX_FINDINGS, Row, findings_of
from gric_ray.auditing.boxes.scoring import BoxHeads, Columns, wrong_label_scores
from gric_ray.auditing.boxes.thresholds import ScoreCounts
from gric_ray.data.boxes import BOXES_COLUMN, boxes_from
from gric_ray.data.embeddings.columns import embedding_array
from gric_ray.data.rows import Array
from gric_ray.data.sources.walk import file_info
from gric_ray.engine.stages.boxes.pieces import Piece
from gric_ray.io import tables
from gric_ray.results.records import BoxCounts


def score_piece(heads: BoxHeads, classes: Mapping[str, int], piece: Piece) -> Doubts:
    """Store a row of scores for each usable and each proposed box. `image` is its image's row in the piece."""
    found = []
    for row, (image, numbers) in enumerate(piece.annotated(piece.read(), classes)):
        scores = heads.score(image)
        count = len(scores["predicted_iou"])
        places = {"image": np.full(count, row), "fold": np.full(count, image.fold)}
        found.append(scores | places | {"box": np.array(numbers + [0] * (count - len(numbers)), np.int64)})
    joined = {name: np.concatenate([scores[name] for scores in found]) for name in found[0]}
    save_scores(piece, joined)
    return Doubts.of(joined, len(classes))


def save_scores(piece: Piece, scores: Columns, *, with_crops: bool = False) -> None:
    columns = {name: embedding_array(values) if values.ndim > 1 else values for name, values in scores.items()}
    tables.write_table(piece.url("crop scores" if with_crops else "scores"), pa.table(columns))


def load_scores(piece: Piece, *, with_crops: bool = True) -> Columns:
    """Read a piece's scores, with the classes as its crops show them, where those have been judged."""

    def values(column: pa.Array) -> Array:
        is_matrix = pa.types.is_fixed_size_list(column.type)
        return np.array(column.flatten()).reshape(-1, column.type.list_size) if is_matrix else np.array(column)

    has_crops = with_crops and file_info(piece.url("crop scores"))
    table = tables.read_table(piece.url("crop scores" if has_crops else "scores"))
    scores = {name: values(table[name].combine_chunks()) for name in table.column_names}
    return scores | {"wrong_label": wrong_label_scores(scores["rival_margin"], scores["predicted_iou"])}


def count_scores(class_count: int, piece: Piece) -> ScoreCounts:
    scores = load_scores(piece)
    given = {name: values[scores["box"] > 0] for name, values in scores.items()}
    return ScoreCounts.of(given, given["class"], class_count)


def write_findings(classes: Sequence[str], thresholds: Mapping[str, Array], piece: Piece) -> BoxCounts:
    """Write a piece's file of boxes/. Without `thresholds` there are no scores, and only geometry is judged."""
    images = piece.read()
    scores = load_scores(piece) if thresholds else dict.fromkeys(["image", "box", "area"], np.zeros(0))
    scores.pop("features", None)
    starts, found = np.searchsorted(scores["image"], np.arange(len(images) + 1)), list[Row]()
    for id_, cells, (start, stop) in zip(images["id"], images[BOXES_COLUMN], itertools.pairwise(starts), strict=True):
        own = zip(*(values[start:stop].tolist() for values in scores.values()), strict=True)
        scored = [dict(zip(scores, values, strict=True)) for values in own]
        found += findings_of(id_.as_py(), boxes_from(cells.as_py()), scored, classes, thresholds)
    tables.write_table(piece.layout.boxes_file(piece.set_name, piece.key), pa.Table.from_pylist(found, BOX_FINDINGS))
    return BoxCounts.of(found, smaller_than_a_patch=int((scores["area"][scores["box"] > 0] < 1).sum()))
