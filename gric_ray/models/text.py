"""Computes text embeddings, and caches them per model."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.columns import embedding_array, vectors_of
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array, l2_normalise
from gric_ray.data.vocabulary.wordnet import DATA
from gric_ray.io import tables
from gric_ray.models.cache import cache_folder
from gric_ray.models.checkpoints import checkpoint_of
from gric_ray.models.encoder import Encoder
from gric_ray.models.native.layers import Transformer
from gric_ray.models.native.loading import read_text
from gric_ray.settings import DEFAULT_MODEL_DIMENSIONS

_BATCH, _INT8_BATCH = 32, 4
_MIN_TEXTS_FOR_INT8 = 256  # fewer texts take less time in fp32 than quantising the weights does
IMAGE_DIRECTION = "<image>"  # in the shipped lexicon: the direction that the model's image embeddings share


def encode_texts(
    spec: EncoderSpec, texts: Sequence[str], threads: int, *, on_gpu: bool = False, rough: bool = False
) -> Array:
    """Run the text tower. If `rough`, many texts are encoded in int8 on a CPU, which is several times faster."""
    import torch

    from gric_ray.models.families import family_of

    device, folder = Encoder(spec=spec, threads=threads, on_gpu=on_gpu).claim_device(), checkpoint_of(spec).folder
    family, is_many = family_of(folder), len(texts) >= _MIN_TEXTS_FOR_INT8
    if rough and is_many and device.type == "cpu" and (native := read_text(folder)):
        return _encode_in_int8(*native, family.tokenizer()(list(texts)).numpy(), threads)
    tower = family.text_tower(device)
    with torch.inference_mode():
        batches = [tower(list(texts[start : start + _BATCH])) for start in range(0, len(texts), _BATCH)]
        return torch.cat(batches).float().cpu().numpy()


def _encode_in_int8(tower: Transformer, token_embeddings: Array, tokens: Array, threads: int) -> Array:
    from gric_ray.models.native.onnx_session import int8_runner
    from gric_ray.models.native.quantisation import quantise

    probes = tokens[:: len(tokens) // _BATCH][:_BATCH]
    runner = int8_runner(tower, quantise(tower, token_embeddings[probes]), threads)
    return runner(token_embeddings[tokens[start : start + _INT8_BATCH]] for start in range(0, len(tokens), _INT8_BATCH))


def shipped_lexicon(spec: EncoderSpec) -> str:
    """Return the path at which the package would ship this model's lexicon embeddings.

    Only the default model's exist. They are shipped because encoding the lexicon takes SigLIP minutes on a laptop.
    """
    return str(DATA / f"lexicon-{spec.fingerprint[:16]}.parquet")


def read_shipped_lexicon() -> dict[str, Array]:
    """Read the default model's lexicon embeddings, by text."""
    table = tables.read_table(str(next(DATA.glob("lexicon-*.parquet"))))
    vectors, _ = vectors_of(table["embedding"].combine_chunks(), DEFAULT_MODEL_DIMENSIONS)
    return dict(zip(table["text"].to_pylist(), vectors, strict=True))


class TextCache:
    """Looks up text embeddings in a model's cache, and encodes and caches those that are missing.

    The cache is read once, for all the `texts` that may be asked for later.
    """

    def __init__(self, spec: EncoderSpec, texts: Sequence[str]) -> None:
        self._spec = spec
        self._exact = self._read([*tables.parts(self._folder(rough=False)), shipped_lexicon(spec)], texts)

    def embeddings(self, texts: Sequence[str], encode: Callable[..., Array], *, rough: bool = False) -> Array:
        """Return (texts, d) embeddings of unit length.

        `rough` allows int8 approximations. They are cached separately, so that they never replace exact ones.
        """
        folder = self._folder(rough=rough)
        known = self._read(tables.parts(folder), texts) | self._exact if rough else self._exact
        if missing := [text for text in dict.fromkeys(texts) if text not in known]:
            vectors = encode(missing, rough=True) if rough else encode(missing)
            table = pa.table({"text": missing, "embedding": embedding_array(vectors)})
            tables.write_table(tables.part_url(folder, missing), table)
            known.update(zip(missing, vectors, strict=True))
        return l2_normalise(np.reshape([known[text] for text in texts], (len(texts), self._spec.dimensions)))

    def _folder(self, *, rough: bool) -> str:
        return str(cache_folder() / ("rough-texts" if rough else "texts") / self._spec.fingerprint)

    def _read(self, urls: Iterable[str], texts: Sequence[str]) -> dict[str, Array]:
        found: dict[str, Array] = {}
        for url in urls:
            try:
                table = tables.read_table(url)
            except tables.DAMAGE_ERRORS:
                continue
            table = table.filter(pc.is_in(table["text"], pa.array(texts, pa.string())))
            vectors, _ = vectors_of(table["embedding"].combine_chunks(), self._spec.dimensions)
            found |= zip(table["text"].to_pylist(), vectors, strict=True)
        return found


def text_embeddings(
    spec: EncoderSpec, texts: Sequence[str], encode: Callable[..., Array], *, rough: bool = False
) -> Array:
    """Return (texts, d) embeddings of unit length, calling `encode` only for texts that are not cached."""
    return TextCache(spec, texts).embeddings(texts, encode, rough=rough)
