"""Compares stored embeddings with a text or with one image. The review page and `gric-ray search` both build on it."""

import functools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.embeddings.stored import FEW_ROWS, EmbeddingFiles
from gric_ray.data.rows import Array, Batch, l2_normalise, row_norms
from gric_ray.data.vocabulary.wordnet import lexicon
from gric_ray.errors import InputError
from gric_ray.models.text import encode_texts, text_embeddings
from gric_ray.results.folder import ResultFolder

# A text matches an image if it fits it this many standard deviations better than unrelated words do.
_MIN_MATCH, _UNRELATED_WORDS = 3.0, 100
IMAGES_TRIED = 5  # how many of a text's best matches to check with `any_matches`


def text_vectors(folder: ResultFolder, texts: Iterable[str], *, apart: bool = False) -> Array:
    """Embed texts with the folder's model and prompt template, at unit length.

    With `apart`, the model runs in a process that ends afterwards, so that this one never takes on PyTorch's memory.
    """
    run = folder.manifest.run
    if run.encoder is None:
        raise InputError(f"the model behind the embeddings of {folder.root} is not known, so search them by example")
    if not run.encoder.has_text:
        raise InputError(
            f"the model {run.encoder.model} has no text tower; search by example, or use a CLIP or SigLIP model"
        )
    how = _encode_apart if apart and "torch" not in sys.modules else encode_texts
    encode = functools.partial(how, run.encoder, threads=os.cpu_count() or 1)
    return text_embeddings(run.encoder, [run.settings["template"].format(name=text) for text in texts], encode)


def _encode_apart(spec: EncoderSpec, texts: Sequence[str], threads: int) -> Array:
    # Unlike multiprocessing, loky does not run the caller's script again in the new process.
    from joblib.externals.loky import ProcessPoolExecutor

    with ProcessPoolExecutor(1) as process:
        return np.asarray(process.submit(encode_texts, spec, texts, threads).result())


def unrelated_words() -> list[str]:
    """Return about a hundred everyday words. The default model's embeddings of them are shipped."""
    words = lexicon()
    return list(words[:: max(len(words) // _UNRELATED_WORDS, 1)])


def any_matches(images: Iterable[Array], text: Array, unrelated: Array) -> bool:
    """Tell whether any of these images is likely to show a text. Cosines alone differ too much by model."""
    compared = ((text @ image, unrelated @ image) for image in images)
    return any(own > others.mean() + _MIN_MATCH * others.std() for own, others in compared)


def image_vector(embeddings: EmbeddingFiles, id_: str) -> Array | None:
    """Return one image's embedding at unit length, or None if these files do not have it."""
    for part in embeddings.parts:
        for batch, _ in replace(embeddings, parts=[part], only_ids=frozenset([id_]), batch_rows=FEW_ROWS).read():
            if len(batch):
                return np.asarray(l2_normalise(batch.features)[0])
    return None


def cosines_to(vector: Array, embeddings: EmbeddingFiles) -> Iterator[tuple[Batch, Array]]:
    """Yield each batch of embeddings with its cosines to a vector of unit length."""
    if embeddings.dimensions != len(vector):
        raise InputError("These images were encoded by another model, so they cannot be compared.")
    for batch, _ in embeddings.read():
        yield batch, batch.features @ vector.astype(np.float32) / row_norms(batch.features)
