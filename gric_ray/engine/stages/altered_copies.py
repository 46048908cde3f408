"""Embeds an altered copy of some trusted images, from which a fit learns to tolerate re-saving and exposure."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gric_ray.data.decoding.alteration import altered
from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.decoding.image_stats import content_digest
from gric_ray.data.decoding.resize import resize
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array, Batch, hash_vectors
from gric_ray.data.sources.base import Item
from gric_ray.detection.fitting.nuisance import AlteredCopies
from gric_ray.engine.cluster.tasks import run_on_worker
from gric_ray.engine.encode.config import SMALL_MODEL_BYTES, EncodingConfig
from gric_ray.engine.encode.selection import gpus_for_one_task, threads_for_one_task
from gric_ray.errors import BadImageError
from gric_ray.models.encoder import Encoder
from gric_ray.results.images import ImageSet
from gric_ray.settings import Settings
from gric_ray.wording import counted

log = logging.getLogger(__name__)

_BATCH_SIZE = 16


@dataclass(frozen=True)
class CopyEmbedder:
    """Call it with trusted rows to get their `AlteredCopies`. It leaves out the images that can no longer be read."""

    known: Mapping[int, Array]  # copies that were embedded before, by the hash of the original's embedding
    embed: Callable[[Sequence[str]], Mapping[str, Array]]  # from ids to the embeddings of new copies

    def __call__(self, originals: Batch) -> AlteredCopies:
        keys = dict(zip(originals.ids, hash_vectors(originals.features).tolist(), strict=True))
        found = {id_: self.known[key] for id_, key in keys.items() if key in self.known}
        if missing := [id_ for id_ in keys if id_ not in found]:
            found |= self.embed(missing)
        originals = originals[np.array([id_ in found for id_ in originals.ids])]
        return AlteredCopies(originals, np.reshape([found[id_] for id_ in originals.ids], originals.features.shape))


def copy_encoder(
    images: ImageSet, spec: EncoderSpec, weight_bytes: int, settings: Settings
) -> Callable[[Sequence[str]], dict[str, Array]]:
    """Make a function that alters images by id, and embeds them on one worker just as their originals were."""
    gpus = 0 if spec.precision == "int8" else gpus_for_one_task(settings)
    encoder = Encoder(spec=spec, threads=threads_for_one_task(), on_gpu=bool(gpus), batch_size=_BATCH_SIZE)
    decoder = EncodingConfig(spec, weight_bytes, gpus, settings).decoder

    def encode(ids: Sequence[str]) -> dict[str, Array]:
        log.info("Encoding an altered copy of %s, to tolerate re-saving", counted(len(ids), "trusted image"))
        work = partial(_encode, encoder, decoder, images, ids)
        return run_on_worker(work, gpus=gpus, alone=weight_bytes >= SMALL_MODEL_BYTES)

    return encode


def _encode(encoder: Encoder, decoder: Decoder, images: ImageSet, ids: Sequence[str]) -> dict[str, Array]:
    if not (pixels := dict(_altered_pixels(decoder, images, images.locate(dict.fromkeys(ids)).values()))):
        return {}
    runtime, copies = encoder.start(), list(pixels.values())
    starts = range(0, len(copies), runtime.batch_size)
    vectors = np.concatenate([runtime(copies[at : at + runtime.batch_size]) for at in starts])
    return {id_: vector for id_, vector in zip(pixels, vectors, strict=True) if np.isfinite(vector).all()}


def _altered_pixels(decoder: Decoder, images: ImageSet, items: Iterable[Item]) -> Iterator[tuple[str, Array]]:
    for item, data in images.read(items):
        if isinstance(data, bytes):
            with contextlib.suppress(BadImageError):
                copy = altered(decoder.image(data), decoder.preprocessing.side, content_digest(data))
                yield item.id, resize(copy, decoder.preprocessing, fast=decoder.fast)
