"""Embeds an altered copy of some trusted images, from which a fit learns to tolerate re-saving and exposure."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.rows import Array, Batch, hash_vectors
from gric_ray.detection.fitting.nuisance import AlteredCopies
from gric_ray.engine.cluster.tasks import run_on_worker
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.selection import gpus_for_one_task, threads_for_one_task
from gric_ray.errors import BadImageError
from gric_ray.models.encoder import Encoder
from gric_ray.models.spec_choice import SMALL_MODEL_BYTES
from gric_ray.results.images import ImageSet
from gric_ray.wording import counted

log = logging.getLogger(__name__)

_BATCH_SIZE = 16


Copies = Mapping[int, Array]  # pixels or embeddings, by the hash of the original's embedding


@dataclass(frozen=True)
class CopyEmbedder:
    """Call it with trusted rows to get their `AlteredCopies`. It leaves out the images that can no longer be read."""

    known: Copies  # those that were embedded before
    embed: Callable[[Batch], Copies]

    def __call__(self, originals: Batch) -> AlteredCopies:
        keys = hash_vectors(originals.features).tolist()
        missing = originals[np.array([key not in self.known for key in keys])]
        found = {**self.known, **(self.embed(missing) if len(missing) else {})}
        originals = originals[np.array([key in found for key in keys])]
        return AlteredCopies(
            originals, np.reshape([found[key] for key in keys if key in found], originals.features.shape)
        )


def altering_decoder(encoding: EncodingConfig) -> Decoder:
    return replace(encoding.decoder, alters=True, leave_jpegs=False)


def embed_on_a_worker(encoding: EncodingConfig, pixels: Callable[[], Copies]) -> Copies:
    """Embed the altered images just as their originals were. They are too few to need an actor pool."""
    gpus = 0 if encoding.spec.precision == "int8" else gpus_for_one_task(encoding.settings)
    encoder = Encoder(spec=encoding.spec, threads=threads_for_one_task(), on_gpu=bool(gpus), batch_size=_BATCH_SIZE)
    return run_on_worker(partial(_embed, encoder, pixels), gpus=gpus, alone=encoding.weight_bytes >= SMALL_MODEL_BYTES)


def embed_from_files(images: ImageSet, encoding: EncodingConfig, originals: Batch) -> Copies:
    """Read some images of a set again, alter them and embed them."""
    log.info("Encoding an altered copy of %s, to tolerate re-saving", counted(len(originals), "trusted image"))
    keys = dict(zip(originals.ids, hash_vectors(originals.features).tolist(), strict=True))
    return embed_on_a_worker(encoding, partial(_read_altered, images, altering_decoder(encoding), keys))


def _read_altered(images: ImageSet, decoder: Decoder, keys: Mapping[str, int]) -> Copies:
    pixels = {}
    for item, data in images.read(images.locate(dict.fromkeys(keys)).values()):
        if isinstance(data, bytes):
            with contextlib.suppress(BadImageError):
                pixels[keys[item.id]] = decoder(data)
    return pixels


def _embed(encoder: Encoder, pixels: Callable[[], Copies]) -> Copies:
    if not (copies := pixels()):
        return {}
    runtime, images = encoder.start(), list(copies.values())
    starts = range(0, len(images), runtime.batch_size)
    vectors = np.concatenate([runtime(images[at : at + runtime.batch_size]) for at in starts])
    return {key: vector for key, vector in zip(copies, vectors, strict=True) if np.isfinite(vector).all()}
