from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from gric_ray import Settings
from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.embeddings.spec import FIRST_RECIPE, NATIVE_INT8
from gric_ray.data.rows import l2_normalise
from gric_ray.data.vocabulary import wordnet
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.models.encoder import Encoder
from gric_ray.models.text import encode_texts, text_embeddings
from tests.support.data import SHARED, needs_shared, shared_rows


def test_the_shipped_lexicon_is_whole_and_is_what_the_model_gives(real_model):
    texts = [Settings().template.format(name=word) for word in wordnet.lexicon()]
    shipped = text_embeddings(real_model.spec, texts, lambda missing: pytest.fail(f"not shipped: {missing[:3]}"))
    assert (shipped[::499] * l2_normalise(encode_texts(real_model.spec, texts[::499], 2))).sum(axis=1).min() > 0.99999


@needs_shared
def test_photos_match_the_reference_embeddings(real_model):
    rows, decode = shared_rows("grocery", "fit")[::70], Decoder(real_model.spec.preprocessing, 10**8, 10**8)
    images = [decode((SHARED / "data/grocery/fit" / id_).read_bytes()) for id_ in rows.ids]
    found = Encoder(spec=real_model.spec, threads=2).start()(images)
    assert (l2_normalise(found) * l2_normalise(rows.features)).sum(axis=1).min() > 0.9999


@needs_shared
def test_prompts_match_the_reference_embeddings(real_model):
    folder = SHARED / "data/embeddings/cifar10"
    expected = np.load(folder / "prompts.npz")
    prompts = Vocabulary(Settings(classes=folder / "classes.csv")).prompts(set(expected["labels"]), {})
    found = encode_texts(real_model.spec, [prompt.informative for prompt in prompts], 2)
    assert (l2_normalise(found) * l2_normalise(expected["informative"])).sum(axis=1).min() > 0.99999


@needs_shared
@pytest.mark.parametrize(("precision", "least"), [("bf16", 0.999), ("int8", 0.995)])
def test_quicker_precisions_keep_their_cosine_on_photos(real_model, precision, least):
    rows, decode = shared_rows("grocery", "fit")[::70], Decoder(real_model.spec.preprocessing, 10**8, 10**8)
    images = [decode((SHARED / "data/grocery/fit" / id_).read_bytes()) for id_ in rows.ids]
    recipe = NATIVE_INT8 if precision == "int8" else FIRST_RECIPE
    found = Encoder(spec=replace(real_model.spec, precision=precision, recipe=recipe), threads=2).start()(images)
    assert (l2_normalise(found) * l2_normalise(rows.features)).sum(axis=1).min() > least


@needs_shared
def test_int8_gives_the_same_embedding_with_any_number_of_blas_threads(real_model):
    """A job's workers have one thread each, and a Scorer has those of its caller's NumPy."""
    spec, found = replace(real_model.spec, precision="int8", recipe=NATIVE_INT8), []
    image = Decoder(spec.preprocessing, 10**8, 10**8)((SHARED / "data/grocery/fit/Anjou/Anjou_001.jpg").read_bytes())
    for threads in (1, 2):
        with threadpool_limits(threads, user_api="blas"):
            found.append(Encoder(spec=spec, threads=2).start()([image]))
    np.testing.assert_allclose(*found, atol=1e-5)
