"""Embeds, scores and fits on a Ray Dataset, as steps of the user's own pipeline in the user's Ray session."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from PIL import Image
from ray.data import Dataset

from gric_ray.data.decoding.decode import to_rgb
from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.decoding.levels import Levels, NoWindowError, merge_levels
from gric_ray.data.decoding.resize import resize
from gric_ray.data.embeddings.columns import (
    embedding_array,
    id_strings,
    label_column,
    label_strings,
    required_column,
    vectors_of,
)
from gric_ray.data.embeddings.stored import among
from gric_ray.data.rows import BATCH_ROWS, FOLDER, UNLABELLED, Batch, Grouping, T, by_folder
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.detection.detector import Detector
from gric_ray.engine.cluster import resources
from gric_ray.engine.cluster.reduce import merge_in_tree
from gric_ray.engine.cluster.tasks import as_task
from gric_ray.engine.encode import model
from gric_ray.engine.encode.actor import (
    EncodingActor,
    Outcome,
    actor_options,
    as_columns,
    as_pixel_columns,
    from_pixel_columns,
    with_retries,
)
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.selection import choose_encoding
from gric_ray.engine.timer import StageTimer
from gric_ray.errors import BadImageError, InputError
from gric_ray.models.fit_setup import FitSetup
from gric_ray.settings import NONE, Settings

log = logging.getLogger(__name__)

_CPU_BATCH = 32
_INTERNAL_PREFIX = "__gric_ray_"  # marks the columns that only pass from one of our steps to the next


def embed_dataset(dataset: Dataset, *, image_column: str = "image", settings: Settings | None = None) -> Dataset:
    """Embed a dataset's images, adding the columns `embedding` and `error`.

    An image is a file's bytes, a {bytes, path} struct or a uint8 array. No row is dropped: one that fails has its
    reason in `error`, and an embedding of zeros.
    """
    settings = settings or Settings()
    described_model = model.describe_model(settings, None)
    return _embed(dataset, image_column, choose_encoding(described_model, settings, None, binding=False))


def score_dataset(
    detector: Detector, dataset: Dataset, *, image_column: str = "image", settings: Settings | None = None
) -> Dataset:
    """Score a dataset's `embedding` column, or else its images, adding the columns of `Detector.score`.

    A row that fails has null scores, and its reason in `error`.
    """
    settings = settings or Settings()
    if settings.adapt or settings.false_discovery_rate:
        raise InputError("adapt and false_discovery_rate need the whole set: use a job, or Detector.judge")
    detector = replace(detector, false_alarm_rate=settings.false_alarm_rate or detector.false_alarm_rate)
    if "embedding" not in dataset.columns():
        spec = detector.encoder
        if spec is None and settings.model is None:
            raise InputError(
                "the detector was fitted on embeddings of an unknown model; name it in Settings(model=...)"
            )
        encoding = choose_encoding(model.describe_model(settings, spec), settings, spec, binding=False)
        encoding = (
            encoding.with_levels(
                merge_levels(spec.levels, encoding.spec.levels or Levels(), "the settings do not suit the detector")
            )
            if spec
            else encoding
        )
        if spec and (note := model.check_compatible(spec, encoding.spec, "The dataset")):
            log.warning(note)
        dataset = _embed(dataset, image_column, encoding)
    return dataset.map_batches(partial(_score, detector_ref=ray.put(detector)), batch_size=None, batch_format="pyarrow")


def fit_dataset(dataset: Dataset, *, image_column: str = "image", settings: Settings | None = None) -> Detector:
    """Fit a detector on a dataset of trusted images or embeddings, using its `label` and `id` columns if it has them.

    The embeddings are kept in Ray's object store during the fit. For a dataset of embeddings, class names are used only
    if `settings.model` says which model made them.
    """
    settings = settings or Settings()
    if settings.decisions:
        raise InputError("fit_dataset cannot apply review decisions; use gric_ray.fit")
    vocabulary, described_model, spec = Vocabulary(settings), None, None
    has_images = "embedding" not in dataset.columns()
    if has_images or settings.model not in (None, NONE):
        described_model = model.describe_model(settings, None)
        encoding = choose_encoding(described_model, settings, None, binding=False)
        spec = encoding.spec
        dataset = _embed(dataset, image_column, encoding).drop_columns([image_column]) if has_images else dataset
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
    fit = replace(fit_setup, spec=spec).fit(replace(rows, keep=keep), settings, grouping=grouping)
    for note in (*vocabulary.notes, *fit.notes):
        log.warning(note)
    return fit.detector


def _embed(dataset: Dataset, column: str, encoding: EncodingConfig) -> Dataset:
    """Append the steps that decode and embed `column` to the dataset's plan."""
    if column not in dataset.columns():
        raise InputError(f"the dataset has no column {column!r} of images; it has {dataset.columns()}")
    pool, decoder = encoding.pool(), replace(encoding.decoder, leave_jpegs=False)
    # The steps before and after ours need CPUs too, or the pipeline would hang.
    cores = resources.cpu_count()
    cpus = min(pool.cpus, (cores - max(1, cores // 4)) / min(pool.max_actors, cores))
    options = actor_options(pool, math.floor(cpus) if cpus >= 1 else math.floor(100 * cpus) / 100)
    if pool.gpus:  # a GPU needs many cores to decode for it, whereas CPU actors already use every core
        decode = partial(_decode_column, column, decoder)
        dataset = dataset.map_batches(decode, batch_size=encoding.settings.batch_size, batch_format="pyarrow")
    feed = partial(_embed_column, column, encoding.spec.dimensions)
    arguments = [encoding.starter(pool, images=0), decoder, feed, encoding.gpu_batch_size(pool)]
    batch_size = encoding.gpu_batch_size(pool) or _CPU_BATCH
    return dataset.map_batches(EncodingActor, fn_constructor_args=arguments, batch_size=batch_size, **options)


def _decoded(column: pa.ChunkedArray, decoder: Decoder) -> Iterator[Outcome]:
    return (with_retries(partial(_decode_value, value, decoder), "decoding") for value in column)


def _decode_column(column: str, decoder: Decoder, table: pa.Table) -> pa.Table:
    columns = as_pixel_columns(list(_decoded(table[column], decoder)))
    return _with_columns(table, {_INTERNAL_PREFIX + name: values for name, values in columns.items()})


def _embed_column(column: str, dimensions: int, table: pa.Table, actor: EncodingActor) -> pa.Table:
    if internal := [name for name in table.column_names if name.startswith(_INTERNAL_PREFIX)]:
        images = from_pixel_columns(
            {name.removeprefix(_INTERNAL_PREFIX): table[name] for name in internal}, actor.decoder
        )
    else:
        images = _decoded(table[column], actor.decoder)
    vectors, reasons = as_columns(actor.embed(images, StageTimer()), dimensions)
    return _with_columns(table.drop_columns(internal), {"embedding": embedding_array(vectors), "error": reasons})


def _decode_value(scalar: pa.Scalar, decoder: Decoder) -> Outcome:
    """Decode and resize one value of the image column, or return the error that says why it is unusable."""
    value = scalar.to_numpy() if isinstance(scalar, pa.FixedShapeTensorScalar) else scalar.as_py()
    value = value.get("bytes") if isinstance(value, dict) else value
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (2, 3):
        return resize(to_rgb(Image.fromarray(value)), decoder.preprocessing, fast=decoder.fast)
    if not isinstance(value, bytes):
        return BadImageError(f"neither a file's bytes nor a uint8 array: {type(value).__name__}")
    try:
        return decoder(value)
    except NoWindowError as missing_window:
        levels = decoder.levels or Levels()
        if levels.given is None:
            return BadImageError(f"{missing_window}: set value_range")
        return _decode_value(scalar, replace(decoder, levels=levels.with_window(missing_window.args[1], [(0, 255)])))
    except BadImageError as error:
        return error


def _with_columns(table: pa.Table, columns: dict[str, Any]) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def _score(table: pa.Table, detector_ref: ray.ObjectRef) -> pa.Table:
    detector: Detector = ray.get(detector_ref)
    vectors, reasons = vectors_of(table["embedding"].combine_chunks(), detector.dimensions)
    good = ~reasons.astype(bool)
    scores = detector.score(vectors[good]).take(pa.array(np.cumsum(good) - 1, mask=~good))
    earlier = table["error"].to_pylist() if "error" in table.column_names else [None] * len(table)
    errors = pa.array([first or second for first, second in zip(earlier, reasons, strict=True)], pa.string())
    return _with_columns(table, dict(zip(scores.column_names, scores.columns, strict=True)) | {"error": errors})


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
