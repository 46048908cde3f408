"""Measures how well a model predicts a collection's labels, on a few hundred of its images."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.rows import Array, classes_of, hash_ids, l2_normalise
from gric_ray.data.sources.base import Container, Item, Shard, to_items
from gric_ray.data.sources.discovery import DiscoveredSet
from gric_ray.data.sources.kinds import SOURCES
from gric_ray.data.sources.listings import Listings
from gric_ray.engine.cluster.tasks import parallel_map_for
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.stages.altered_copies import embed_on_a_worker
from gric_ray.errors import BadImageError

TRIAL_IMAGES = 300
_MAX_CLASSES, _MIN_CLASS_SIZE = 30, 3
_SAMPLED_SHARDS, _ITEMS_PER_SHARD = 32, 1000

Drawn = tuple[str, Item]  # the kind of an image's source, and the image


def draw_labelled(sets: Sequence[tuple[DiscoveredSet, Listings, frozenset[str] | None]], seed: int) -> list[Drawn]:
    """Draw about equally many images from each of some classes. Each set comes with its listing and its kept labels.

    Returns no images unless there are two classes to tell apart.
    """
    by_label = defaultdict[str, list[Drawn]](list)
    for found, listings, keep in sets:
        shards = found.shards[:: -(-len(found.shards) // _SAMPLED_SHARDS) or 1]
        parallel_map = parallel_map_for(found.label_counts.images)
        for item in itertools.chain(*parallel_map(partial(_items, found.kind, listings, seed), shards)):
            if item.label and not item.problem and (keep is None or item.label in keep):
                by_label[item.label].append((found.kind, item))
    random = np.random.default_rng(seed)
    classes = [some for _, some in sorted(by_label.items()) if len(some) >= _MIN_CLASS_SIZE]
    classes = [classes[number] for number in random.permutation(len(classes))[:_MAX_CLASSES]]
    if len(classes) < 2:
        return []
    return [some[row] for some in classes for row in random.permutation(len(some))[: TRIAL_IMAGES // len(classes)]]


def label_accuracy(encoding: EncodingConfig, drawn: Sequence[Drawn]) -> float:
    """Embed the images, and return the share of their labels that the other images predict."""
    # The set's range of values is not measured yet, so an image of high bit depth is scaled by itself.
    decoder = replace(encoding.decoder, leave_jpegs=False, levels=None)
    vectors = embed_on_a_worker(encoding, partial(_read, decoder, drawn))
    labels = np.array([drawn[row][1].label for row in vectors], object)
    return leave_one_out_accuracy(np.array(list(vectors.values())), labels) if vectors else 0.0


def leave_one_out_accuracy(vectors: Array, labels: Array) -> float:
    """Classify each vector by its nearest class centre, computed without it, and return the share that are right."""
    points, classes = l2_normalise(vectors), classes_of(labels)[1]
    points = l2_normalise(points - points.mean(axis=0))
    is_member = np.eye(classes.max() + 1)[classes]
    sums = is_member.T @ points
    cosines = points @ l2_normalise(sums).T
    # Less a margin, or rounding would give every tie to the right class.
    cosines[np.arange(len(points)), classes] = (points * l2_normalise(sums[classes] - points)).sum(axis=1) - 1e-4
    return float(np.mean(cosines.argmax(axis=1) == classes))


def _items(kind: str, listings: Listings, seed: int, shard: Shard) -> list[Item]:
    if shard.unlisted and isinstance(source := SOURCES[kind], Container):
        items = next(source.indexes(shard.unlisted)).items
    else:
        items = listings.load(shard.key).items
    draws = hash_ids(f"{seed} {id_}" for id_ in items["id"].to_pylist())
    return to_items(items.take(draws.argsort()[:_ITEMS_PER_SHARD]))


def _read(decoder: Decoder, drawn: Sequence[Drawn]) -> dict[int, Array]:
    """Decode the images that can be, and return their pixels by their place in `drawn`."""
    pixels, usable = {}, [row for row, (_, item) in enumerate(drawn) if not decoder.refusal(item.size)]
    in_file_order = sorted(usable, key=lambda row: (drawn[row][0], drawn[row][1].url, drawn[row][1].position))
    for kind, some in itertools.groupby(in_file_order, lambda row: drawn[row][0]):
        rows = list(some)
        for row, data in zip(rows, SOURCES[kind].read([drawn[row][1] for row in rows]), strict=True):
            if isinstance(data, bytes):
                with contextlib.suppress(BadImageError):
                    pixels[row] = decoder(data)
    return pixels
