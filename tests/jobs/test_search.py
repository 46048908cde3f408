"""`gric-ray search`."""

import os
from dataclasses import replace

import numpy as np
import pytest

import gric_ray
from gric_ray import InputError
from gric_ray.cli import main
from gric_ray.data.rows import l2_normalise
from gric_ray.jobs import search
from gric_ray.results import similarity
from gric_ray.results.folder import ResultFolder
from tests.support import data
from tests.support.audits import decide, write_audit
from tests.support.folders import read_csv

VECTORS = l2_normalise(np.random.default_rng(0).normal(size=(100, 32)))
ROWS = [{"id": f"{n:02}", "label": "a", "embedding": 3 * v, "is_clean": n % 2 == 0} for n, v in enumerate(VECTORS)]
ENCODER = ResultFolder.open(data.ROOT / "tests/formats/2").manifest.run.encoder


@pytest.mark.parametrize("count", [1, 7, 500])
def test_an_example_finds_the_nearest_images_of_every_set_with_decisions_applied(tmp_path, monkeypatch, count):
    monkeypatch.setattr(search, "FEW_ROWS", 8)
    out, cosines = write_audit(tmp_path, {"x": ROWS[:60], "y": ROWS[60:]}), VECTORS @ VECTORS[70]
    removed, *nearest = [n for n in np.argsort(-cosines) if n < 60][:1] + list(np.argsort(-cosines))
    decide(out, "x", {f"{removed:02}": "remove"})
    decide(out, "y", {"70": "b"})
    nearest = [n for n in nearest if n != removed][:count]
    found = gric_ray.search(out, like="70", count=count)
    assert found.column_names == ["set", "id", "path", "label", "similarity"]
    assert found["id"].to_pylist() == [f"{n:02}" for n in nearest]
    assert found["similarity"].to_pylist() == pytest.approx(cosines[nearest], abs=1e-5)
    assert found["label"][0].as_py() == "b"
    assert set(gric_ray.search(out, like="70", sets=["x"])["set"].to_pylist()) == {"x"}


def test_bad_queries_say_what_to_write_instead(tmp_path):
    out = write_audit(tmp_path, {"x": ROWS[:5], "y": [ROWS[9] | {"id": "00"}]})
    for options, message in (
        ({"like": "00"}, "write --like x=00 or y=00"),
        ({"like": "99"}, "no embedded image of x, y has the id or path '99'"),
        ({"like": "01", "sets": ["z"]}, "has no set 'z'"),
        ({"like": "01", "count": -1}, "from 1"),
        ({"like": "01", "to": tmp_path / "x.parquet"}, "would overwrite a source"),
        ({"like": "01", "text": "a cat"}, "either by text or by example"),
        ({"text": " "}, "is empty"),
        ({"text": "a cat"}, "model behind the embeddings .* is not known"),
    ):
        with pytest.raises(InputError, match=message):
            gric_ray.search(out, **options)
    assert gric_ray.search(out, like="y=00", count=1)["set"].to_pylist() == ["y"]
    with pytest.raises(InputError, match="has no text tower"):
        gric_ray.search(write_audit(tmp_path, {"x": ROWS}, encoder=replace(ENCODER, has_text=False)), text="a cat")


def test_words_are_put_into_the_prompt_and_a_poor_match_is_pointed_out(tmp_path, monkeypatch, capsys):
    def text_embeddings(spec, prompts, encode):
        texts = l2_normalise(np.random.default_rng(1).normal(size=(len(prompts), 32)))
        texts[0] = VECTORS[5] if prompts[0] == "a photo of a {five}" else texts[0] / 10
        return texts

    monkeypatch.setattr(similarity, "text_embeddings", text_embeddings)
    out = str(write_audit(tmp_path, {"x": ROWS}, encoder=ENCODER))
    assert main(["search", out, "--text", "{five}", "--count", "2"]) == 0
    printed, notes = capsys.readouterr()
    assert (printed.splitlines()[2].split(), notes) == (["1.000", "x", "a", "05"], "")
    assert main(["search", out, "--text", "zebra", "--to", f"{tmp_path}/found.csv"]) == 0
    assert "Nothing here is close to “zebra”" in capsys.readouterr().err
    assert len(read_csv(tmp_path / "found.csv")) == 20


def test_the_text_model_can_run_in_a_process_of_its_own(monkeypatch):
    monkeypatch.setattr(similarity, "encode_texts", lambda *_: [os.getpid()])
    assert similarity._encode_apart(None, ["a cat"], 1) != [os.getpid()]


def test_images_that_were_only_embedded_are_found_by_path_and_by_words(in_process, images, settings, tmp_path):
    gric_ray.embed({"photos": images / "id_test"}, out=tmp_path, settings=settings)
    (best,) = gric_ray.search(tmp_path, like=images / "id_test/red/103.png", count=1).to_pylist()
    assert (best["id"], best["path"], best["label"]) == ("red/103.png", str(images / "id_test/red/103.png"), "red")
    assert len(gric_ray.search(tmp_path, text="a red thing", count=3)) == 3
