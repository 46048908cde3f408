"""Encode the lexicon with the default model, into gric_ray/data/vocabulary/data. Run it after build_wordnet.py."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gric_ray.data.rows import l2_normalise
from gric_ray.data.vocabulary.wordnet import lexicon
from gric_ray.models.encoder import Encoder
from gric_ray.models.model import describe
from gric_ray.models.probe_images import probe_images
from gric_ray.models.text import IMAGE_DIRECTION, encode_texts, shipped_lexicon, text_embeddings
from gric_ray.settings import DEFAULT_MODEL, Settings


def main() -> None:
    spec = describe(DEFAULT_MODEL).spec
    texts = [Settings().template.format(name=word) for word in lexicon()]
    vectors = text_embeddings(spec, texts, lambda missing: encode_texts(spec, missing, os.cpu_count() or 1))
    images = l2_normalise(Encoder(spec=spec).start_torch()(probe_images(spec.preprocessing)))
    texts, vectors = [*texts, IMAGE_DIRECTION], np.vstack([vectors, l2_normalise(images.mean(axis=0, keepdims=True))])
    column = pa.FixedSizeListArray.from_arrays(pa.array(vectors.astype(np.float16).ravel()), spec.dimensions)
    table = pa.table({"text": texts, "embedding": column})
    split = ["embedding.list.element"]
    pq.write_table(table, shipped_lexicon(spec), compression="zstd", use_dictionary=False, use_byte_stream_split=split)


if __name__ == "__main__":
    main()
