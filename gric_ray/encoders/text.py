"""Text embeddings, cached by model."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.embeddings.columns import embedding_array, vectors_of
from gric_ray.embeddings.spec import EncoderSpec
from gric_ray.encoders.cache import cache_folder
from gric_ray.encoders.checkpoints import checkpoint_of
from gric_ray.files import tables
from gric_ray.fitting.rows import Array, unit
from gric_ray.settings import DEFAULT_MODEL_DIMENSIONS
from gric_ray.vocabulary.wordnet import DATA

_BATCH = 32
IMAGE_DIRECTION = "<image>"  # in the shipped lexicon: the direction that the model's image embeddings share


def encode_texts(spec: EncoderSpec, texts: Sequence[str], threads: int) -> Array:
    """Run the text tower, on a GPU if this process has one."""
    import torch

    from gric_ray.encoders.families import family_of

    torch.set_num_threads(threads)
    tower = family_of(checkpoint_of(spec).folder).text_tower(
        torch.device("cuda" if torch.cuda.is_available() else "cpu")
    )
    with torch.inference_mode():
        batches = [tower(list(texts[start : start + _BATCH])) for start in range(0, len(texts), _BATCH)]
        return torch.cat(batches).float().cpu().numpy()


def shipped_lexicon(spec: EncoderSpec) -> str:
    """Encoding the lexicon takes SigLIP minutes on a laptop, so the default model's comes with the package."""
    return str(DATA / f"lexicon-{spec.fingerprint[:16]}.parquet")


def shipped_defaults() -> dict[str, Array]:
    table = tables.read_table(str(next(DATA.glob("lexicon-*.parquet"))))
    vectors, _ = vectors_of(table["embedding"].combine_chunks(), DEFAULT_MODEL_DIMENSIONS)
    return dict(zip(table["text"].to_pylist(), vectors, strict=True))


def text_embeddings(spec: EncoderSpec, texts: Sequence[str], encode: Callable[[list[str]], Array]) -> Array:
    """(texts, d), of unit length. Only what no cache holds goes to `encode`."""
    folder = str(cache_folder() / "texts" / spec.fingerprint)
    known: dict[str, Array] = {}
    for url in (*tables.parts(folder), shipped_lexicon(spec)):
        try:
            table = tables.read_table(url)
        except tables.DAMAGE:
            continue
        table = table.filter(pc.is_in(table["text"], pa.array(texts, pa.string())))
        vectors, _ = vectors_of(table["embedding"].combine_chunks(), spec.dimensions)
        known |= zip(table["text"].to_pylist(), vectors, strict=True)
    if missing := [text for text in dict.fromkeys(texts) if text not in known]:
        vectors = encode(missing)
        table = pa.table({"text": missing, "embedding": embedding_array(vectors)})
        tables.write_table(tables.part_url(folder, missing), table)
        known |= zip(missing, vectors, strict=True)
    return unit(np.reshape([known[text] for text in texts], (len(texts), spec.dimensions)))
