"""Judges the classes of doubtful boxes again from their crops, which a second encoding pass embeds and stores."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gric_ray.auditing.boxes.classes import ClassHead, add_examples, crop_features
from gric_ray.auditing.boxes.crop_choice import Doubts
from gric_ray.auditing.boxes.ridge import FoldSums
from gric_ray.auditing.boxes.scoring import Columns
from gric_ray.data.embeddings.columns import FINGERPRINT
from gric_ray.data.embeddings.stored import EmbeddingFiles, Part
from gric_ray.data.rows import Array, hash_ids
from gric_ray.data.sources.base import Index, Item, LabelCounts, Shard, to_items, to_table
from gric_ray.data.sources.discovery import DiscoveredSet
from gric_ray.data.sources.layouts import crop_item
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.targets import EncodeTarget
from gric_ray.engine.stages.boxes.pieces import Piece
from gric_ray.engine.stages.boxes.scores import load_scores, save_scores
from gric_ray.engine.stages.encode import encode_sets
from gric_ray.io import tables
from gric_ray.io.parallel import ParallelMap
from gric_ray.results.lease import Lease

_Cropped = tuple[Piece, EmbeddingFiles]


@dataclass(frozen=True)
class CropStage:
    """`class_sizes` has the number of boxes of each class."""

    doubts: Doubts
    class_sizes: Array
    parallel_map: ParallelMap

    def run(
        self, pieces: Sequence[Piece], target_of: Callable[[str], EncodeTarget], encoding: EncodingConfig, lease: Lease
    ) -> dict[str, int]:
        """Encode the crops that are not stored yet, and update the pieces' scores. Returns each set's number of crops.

        `target_of` gives the place for a set's crops.
        """
        targets = {name: target_of(name) for name in dict.fromkeys(piece.set_name for piece in pieces)}
        listed = zip(pieces, self.parallel_map(partial(_list_crops, self.doubts, targets), pieces), strict=True)
        shards = [(piece, key, counts) for piece, (key, counts) in listed if counts.images]
        sets = []
        for name, target in targets.items():
            if own := [(Shard(key), counts) for piece, key, counts in shards if piece.set_name == name]:
                total = sum((counts for _, counts in own), LabelCounts())
                found = DiscoveredSet(name, "", target.kind, 0, label_counts=total, shards=[shard for shard, _ in own])
                sets.append((target, found))
        done, parts = encode_sets(sets, encoding, lease)[0], dict[tuple[str, str | None], list[Part]]()
        for name, result in done.items():
            for part in result.embeddings.parts:
                parts.setdefault((name, tables.shard_of(part.url)), []).append(part)
        dimensions = encoding.spec.dimensions
        work = [(piece, EmbeddingFiles(parts.get((piece.set_name, key), []), dimensions)) for piece, key, _ in shards]
        sums = functools.reduce(
            FoldSums.merge, self.parallel_map(partial(_sums, self.doubts, self.class_sizes), work), FoldSums()
        )
        if sums.covers_every_fold:
            list(self.parallel_map(partial(_judge_again, self.doubts, ClassHead.of(sums)), work))
        return {name: result.usable for name, result in done.items()}


def _crops(doubts: Doubts, piece: Piece, scores: Columns) -> dict[int, Item]:
    """Return the crop of each chosen row of scores. Its name depends only on its place, and so outlives a new label."""
    images = to_items(piece.read())
    places = [",".join(f"{edge:.3f}" for edge in corners) for corners in scores["corners"]]
    draws = hash_ids(f"{images[image].id} {place}" for image, place in zip(scores["image"], places, strict=True))
    chosen = np.flatnonzero(doubts.to_crop(scores, draws / 2.0**64)).tolist()
    return {
        row: crop_item(images[scores["image"][row]], places[row], tuple(scores["corners"][row]), None) for row in chosen
    }


def _list_crops(doubts: Doubts, targets: Mapping[str, EncodeTarget], piece: Piece) -> tuple[str, LabelCounts]:
    index = Index(to_table({item.id: item for item in _crops(doubts, piece, load_scores(piece)).values()}.values()))
    key = tables.digest_of(index.items[FINGERPRINT].to_pylist())
    if len(index.items):
        targets[piece.set_name].listings.save(key, index)
    return key, index.label_counts


def _features(doubts: Doubts, work: _Cropped, scores: Columns) -> tuple[Array, Array]:
    """Return the rows of scores whose crops were embedded, and their features."""
    piece, embeddings = work
    vectors = {id_: row for batch, _ in embeddings.read() for id_, row in zip(batch.ids, batch.features, strict=True)}
    found = {row: vectors[item.id] for row, item in _crops(doubts, piece, scores).items() if item.id in vectors}
    rows = np.array(list(found), np.int64)
    return rows, crop_features(np.reshape(list(found.values()), (-1, embeddings.dimensions)), scores["features"][rows])


def _sums(doubts: Doubts, class_sizes: Array, work: _Cropped) -> FoldSums:
    scores, sums = load_scores(work[0]), FoldSums()
    rows, features = _features(doubts, work, scores)
    for fold in np.unique(scores["fold"][rows]).tolist():
        own = (scores["fold"][rows] == fold) & (scores["class"][rows] >= 0)
        add_examples(sums, fold, features[own], scores["class"][rows][own], class_sizes)
    return sums


def _judge_again(doubts: Doubts, head: ClassHead, work: _Cropped) -> None:
    """Store the crop head's verdicts in a file of their own, so that a task which runs twice chooses the same crops."""
    scores = load_scores(work[0], with_crops=False)
    rows, features = _features(doubts, work, scores)
    for fold in np.unique(scores["fold"][rows]).tolist():
        own = scores["fold"][rows] == fold
        for name, values in vars(head(fold, features[own], scores["class"][rows][own])).items():
            scores[name][rows[own]] = values
    save_scores(work[0], scores, with_crops=True)
