"""Fits a detector on a Ray Dataset, in the user's Ray session."""

import logging
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray
from ray.data import Dataset

from gric_ray.data.decoding.image_stats import content_digest
from gric_ray.data.embeddings.columns import (
    id_strings,
    label_column,
    label_strings,
    required_column,
    vectors_of,
)
from gric_ray.data.embeddings.stored import among
from gric_ray.data.rows import BATCH_ROWS, FOLDER, UNLABELLED, Batch, Grouping, T, by_folder, hash_vectors
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.detection.detector import Detector
from gric_ray.engine.cluster import resources
from gric_ray.engine.cluster.reduce import merge_in_tree
from gric_ray.engine.cluster.tasks import as_task
from gric_ray.engine.datasets import decoded, image_value, require_images, with_embeddings
from gric_ray.engine.encode import model
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.selection import choose_encoding
from gric_ray.engine.stages.altered_copies import Copies, CopyEmbedder, altering_decoder, embed_on_a_worker
from gric_ray.errors import InputError
from gric_ray.models.choice import describe_model
from gric_ray.models.fit_setup import FitSetup
from gric_ray.settings import NONE, Settings

log = logging.getLogger(__name__)

_DIGEST = "__image_digest"
_WHOLE_BLOCKS: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}


def fit_dataset(dataset: Dataset, *, image_column: str = "image", settings: Settings | None = None) -> Detector:
    """Fit a detector on a dataset of trusted images or embeddings, using its `label` and `id` columns if it has them.

    The embeddings are kept in Ray's object store during the fit. For a dataset of embeddings, class names are used only
    if `settings.model` says which model made them. A dataset of images is read a second time, to alter a few.
    """
    settings = settings or Settings()
    if settings.decisions:
        raise InputError("fit_dataset cannot apply review decisions; use gric_ray.fit")
    vocabulary, described_model, spec = Vocabulary(settings), None, None
    has_images = "embedding" not in dataset.columns()
    if has_images or settings.model not in (None, NONE):
        described_model = describe_model(settings, None)
        encoding = choose_encoding(described_model, settings, None, binding=False)
        spec = encoding.spec
    if has_images:
        require_images(dataset, image_column)
        images = dataset.map_batches(partial(_with_digests, image_column), **_WHOLE_BLOCKS)
        dataset = with_embeddings(images, image_column, encoding).drop_columns([image_column])
    dataset = dataset.materialize()
    if not dataset.count():
        raise InputError("the dataset is empty")
    dimensions = len(dataset.take(1)[0]["embedding"])
    if spec and spec.dimensions != dimensions:
        raise InputError(f"the embeddings have {dimensions} dimensions, and {spec.model} gives {spec.dimensions}")

    rows = _DatasetRows(dataset.to_arrow_refs(), dimensions, settings.ignore_labels)
    usable, labels = rows.reduce(lambda b: (len(b), set(b.labels)), lambda a, b: (a[0] + b[0], a[1] | b[1]))
    if failed := dataset.count() - usable:
        log.warning("%s of %s rows cannot be used; embed_dataset gives the reasons.", failed, dataset.count())
    keep = vocabulary.kept("id", labels - {UNLABELLED})
    labels = labels - {UNLABELLED} if keep is None else set(keep)
    vocabulary.check("id", labels)
    fit_setup = FitSetup()
    if described_model:
        fit_setup = model.fit_setup_for(described_model, vocabulary, labels, vocabulary.prompts(labels, {}), settings)
    grouping: Grouping | None = None
    if (column := settings.group_by) and column.lower() == FOLDER:
        grouping = by_folder
    elif column:
        ids_from = required_column(dataset.schema().base_schema, column, "the dataset")
        rows, grouping = replace(rows, ids_from=ids_from), lambda pool: pool.ids
    embedder = None
    if has_images and not settings.flag_camera_changes:
        embedder = CopyEmbedder({}, partial(_embed_copies, images, image_column, rows, encoding))
    fit = replace(fit_setup, spec=spec).fit(replace(rows, keep=keep), settings, grouping=grouping, make_copies=embedder)
    for note in (*vocabulary.notes, *fit.notes):
        log.warning(note)
    return fit.detector


def _with_digests(column: str, table: pa.Table) -> pa.Table:
    """Add a hash of each image, by which it is found again whatever ids the dataset has."""
    values = (image_value(scalar) for scalar in table[column])
    contents = (value.tobytes() if isinstance(value, np.ndarray) else value for value in values)
    digests = [str(content_digest(data)) if isinstance(data, bytes) else None for data in contents]
    return table.append_column(_DIGEST, pa.array(digests, pa.string()))


def _embed_copies(
    images: Dataset, column: str, rows: "_DatasetRows", encoding: EncodingConfig, originals: Batch
) -> Copies:
    """Embed an altered copy of each of the `originals`. That reads the dataset of `images` once more."""
    wanted, decoder = hash_vectors(originals.features), altering_decoder(encoding)

    def keys_by_digest(batch: Batch) -> dict[str, int]:
        batch = batch[np.isin(hash_vectors(batch.features), wanted)]
        return dict(zip(batch.ids, hash_vectors(batch.features).tolist(), strict=True))

    keys = replace(rows, ids_from=_DIGEST).reduce(keys_by_digest, operator.or_)

    def chosen(table: pa.Table) -> pa.Table:
        return table.select([_DIGEST, column]).filter(pc.is_in(table[_DIGEST], pa.array(keys, pa.string())))

    tables: Iterable[pa.Table] = images.map_batches(chosen, **_WHOLE_BLOCKS).iter_batches(**_WHOLE_BLOCKS)
    pixels = {
        keys[digest]: image
        for table in tables
        for digest, image in zip(table[_DIGEST].to_pylist(), decoded(table[column], decoder), strict=True)
        if isinstance(image, np.ndarray)
    }
    return embed_on_a_worker(encoding, lambda: pixels)


@dataclass(frozen=True)
class _DatasetRows:
    """The blocks of a materialised dataset, behind the `Rows` interface that a fit reduces over."""

    blocks: list[ray.ObjectRef]
    dimensions: int
    ignore_labels: bool
    keep: frozenset[str] | None = None
    ids_from: str = "id"  # a fit has no other use for ids, so they may hold the groups

    def reduce(self, summarise: Callable[[Batch], T], merge: Callable[[T, T], T], *, features: bool = True) -> T:
        task, reader = as_task(_DatasetRows._reduce), replace(self, blocks=[])
        step, shared = math.ceil(len(self.blocks) / (2 * resources.cpu_count())), ray.put(summarise)
        starts = range(0, len(self.blocks), step)
        return merge_in_tree([task(reader, shared, merge, *self.blocks[at : at + step]) for at in starts], merge)

    def _reduce(self, summarise: Callable[[Batch], T], merge: Callable[[T, T], T], *blocks: pa.Table) -> T:
        result = summarise(Batch.of(np.zeros((0, self.dimensions), np.float32)))
        if non_empty := [block for block in blocks if len(block)]:
            table = pa.concat_tables(non_empty, promote_options="default")
            for start in range(0, len(table), BATCH_ROWS):
                result = merge(result, summarise(self._batch(table.slice(start, BATCH_ROWS))))
        return result

    def _batch(self, table: pa.Table) -> Batch:
        vectors, reasons = vectors_of(table["embedding"].combine_chunks(), self.dimensions)
        has_labels = label_column(table.schema) == "label" and not self.ignore_labels
        ids = id_strings(table[self.ids_from]) if self.ids_from in table.column_names else [None] * len(table)
        batch = Batch.of(vectors, label_strings(table["label"]).to_pylist() if has_labels else None, ids)
        return batch[among(batch.labels, self.keep) & ~reasons.astype(bool)]
