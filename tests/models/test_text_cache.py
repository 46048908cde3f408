from collections import Counter

import numpy as np

from gric_ray import Settings
from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.vocabulary.prompts import Prompt
from gric_ray.io import tables
from gric_ray.models.fit_setup import build_fit_setup
from gric_ray.models.model import Model


def test_a_fit_reads_each_cached_file_once_and_encodes_each_text_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIC_RAY_CACHE", str(tmp_path))
    preprocessing = Preprocessing(size=(8, 8), crop=(8, 8), resample=2, mean=(0, 0, 0), std=(1, 1, 1))
    spec = EncoderSpec(
        model="m", revision=None, fingerprint="f", has_text=True, dimensions=4, preprocessing=preprocessing
    )
    settings, encoded = Settings(template="{name}"), []

    def encode(texts, rough=False):
        encoded.append((texts, rough))
        return np.array([np.arange(4) + len(text) for text in texts], np.float32)

    def lexicon():
        model, prompts = Model(spec, 0, 100.0, None, (), True), [Prompt.of("cat", "cat", None, settings)]
        return build_fit_setup(model, prompts, ["cat", "wall"], {"cat"}, settings, encode).priors.lexicon

    first, reads, read_table = lexicon(), Counter(), tables.read_table
    monkeypatch.setattr(tables, "read_table", lambda url: reads.update([url]) or read_table(url))
    np.testing.assert_array_equal(lexicon(), first)
    assert encoded == [(["cat"], False), (["wall"], True)]
    assert set(reads.values()) == {1}
