"""Embeds and scores a Ray Dataset, as steps of the user's own pipeline in the user's Ray session."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import Dataset

from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.embeddings.columns import embedding_array, vectors_of
from gric_ray.detection.detector import Detector
from gric_ray.engine.cluster import resources
from gric_ray.engine.encode.actor import (
    EncodingActor,
    actor_options,
    as_pixel_columns,
    from_pixel_columns,
)
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.selection import choose_encoding, encoding_for_detector
from gric_ray.engine.timer import StageTimer
from gric_ray.errors import InputError
from gric_ray.models.choice import describe_model
from gric_ray.models.embedding import Outcome, as_columns, decode_in_memory
from gric_ray.models.pipeline import for_single_images, with_null_rows
from gric_ray.settings import Settings

_CPU_BATCH = 32
_INTERNAL_PREFIX = "__gric_ray_"  # marks the columns that only pass from one of our steps to the next


def embed_dataset(dataset: Dataset, *, image_column: str = "image", settings: Settings | None = None) -> Dataset:
    """Embed a dataset's images, adding the columns `embedding` and `error`.

    An image is a file's bytes, a {bytes, path} struct or an array. No row is dropped: one that fails has its
    reason in `error`, and an embedding of zeros.
    """
    settings = settings or Settings()
    described_model = describe_model(settings, None)
    return with_embeddings(dataset, image_column, choose_encoding(described_model, settings, None, binding=False))


def score_dataset(
    detector: Detector, dataset: Dataset, *, image_column: str = "image", settings: Settings | None = None
) -> Dataset:
    """Score a dataset's `embedding` column, or else its images, adding the columns of `Detector.score`.

    A row that fails has null scores, and its reason in `error`.
    """
    settings = settings or Settings()
    detector = for_single_images(detector, settings)
    if "embedding" not in dataset.columns():
        encoding = encoding_for_detector(detector.encoder, settings)
        dataset = with_embeddings(dataset, image_column, encoding)
    return dataset.map_batches(partial(_score, detector_ref=ray.put(detector)), batch_size=None, batch_format="pyarrow")


def require_images(dataset: Dataset, column: str) -> None:
    if column not in dataset.columns():
        raise InputError(f"the dataset has no column {column!r} of images; it has {dataset.columns()}")


def with_embeddings(dataset: Dataset, column: str, encoding: EncodingConfig) -> Dataset:
    """Append the steps that decode and embed `column` to the dataset's plan."""
    require_images(dataset, column)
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


def decoded(column: pa.ChunkedArray, decoder: Decoder) -> Iterator[Outcome]:
    """Yield the model's pixels for each value of an image column, or the error that says why there are none."""
    return (decode_in_memory(decoder, image_value(value)) for value in column)


def _decode_column(column: str, decoder: Decoder, table: pa.Table) -> pa.Table:
    columns = as_pixel_columns(list(decoded(table[column], decoder)))
    return _with_columns(table, {_INTERNAL_PREFIX + name: values for name, values in columns.items()})


def _embed_column(column: str, dimensions: int, table: pa.Table, actor: EncodingActor) -> pa.Table:
    if internal := [name for name in table.column_names if name.startswith(_INTERNAL_PREFIX)]:
        images = from_pixel_columns(
            {name.removeprefix(_INTERNAL_PREFIX): table[name] for name in internal}, actor.decoder
        )
    else:
        images = decoded(table[column], actor.decoder)
    vectors, reasons = as_columns(actor.embed(images, StageTimer()), dimensions)
    return _with_columns(table.drop_columns(internal), {"embedding": embedding_array(vectors), "error": reasons})


def image_value(scalar: pa.Scalar) -> object:
    """Return a file's bytes or an array of pixels, if that is what a value of the image column holds."""
    value = scalar.to_numpy() if isinstance(scalar, pa.FixedShapeTensorScalar) else scalar.as_py()
    if isinstance(value, list):  # a column of nested lists
        with contextlib.suppress(ValueError):
            return np.array(value)
    return value.get("bytes") if isinstance(value, dict) else value


def _with_columns(table: pa.Table, columns: dict[str, Any]) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def _score(table: pa.Table, detector_ref: ray.ObjectRef) -> pa.Table:
    detector: Detector = ray.get(detector_ref)
    vectors, reasons = vectors_of(table["embedding"].combine_chunks(), detector.dimensions)
    is_usable = ~reasons.astype(bool)
    scores = with_null_rows(detector.score(vectors[is_usable]), is_usable)
    earlier = table["error"].to_pylist() if "error" in table.column_names else [None] * len(table)
    errors = pa.array([first or second for first, second in zip(earlier, reasons, strict=True)], pa.string())
    return _with_columns(table, dict(zip(scores.column_names, scores.columns, strict=True)) | {"error": errors})
