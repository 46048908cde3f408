"""Masks and --exclude, from the job that finds them to the commands that follow it."""

from dataclasses import replace

import pytest

import gric_ray
from gric_ray import InputError, Settings
from gric_ray.cli import main
from tests.support import data, exports, folders
from tests.support.exports import load_dataset, mask, photo, pixels
from tests.support.folders import contents, kept

pytestmark = pytest.mark.usefixtures("in_process")

IMAGES = {"train/good/000.png": photo(0), "test/good/000.png": photo(1), "test/scratch/000.png": photo(2)}
MASKS = {"ground_truth/scratch/000_mask.png": mask(1), "ground_truth/scratch/000_mask_1.png": mask(2)}


def test_masks_are_reported_and_follow_their_images_into_every_format(settings, tmp_path):
    source = data.write_folder(tmp_path / "mvtec", IMAGES | MASKS | {"test/good/old.png": photo(3)})
    audit = exports.audited(tmp_path, settings, source, exclude="old.*")
    notes = " ".join(audit.result.run["notes"])
    assert "has 2 masks, such as ground_truth/scratch/000_mask.png" in notes
    assert "--exclude leaves out 1 image of the set data" in notes
    assert contents(audit.copy("same")) == IMAGES | MASKS

    masks = [pixels(one) for one in MASKS.values()]
    expected = {pixels(image): (id_.split("/")[1], masks * ("scratch" in id_)) for id_, image in IMAGES.items()}
    rows = load_dataset("imagefolder", audit.copy("folders"), split="train")
    assert {pixels(row["image"]): (row["label"], list(map(pixels, row["masks"]))) for row in rows} == expected
    rows = load_dataset("parquet", audit.copy("parquet"), split="train")
    name = rows.features["label"].int2str
    assert {pixels(row["image"]): (name(row["label"]), list(map(pixels, row["masks"]))) for row in rows} == expected
    for row in load_dataset("webdataset", audit.copy("webdataset"), split="train"):
        label, own = expected[pixels(row["png"])]
        assert (row["json"]["label"], row["json"]["masks"]) == (label, len(own))
        assert [pixels(row["mask.png"]), pixels(row["mask_1.png"])] == (own or [pixels(mask(0))] * 2)
    for format in ("folders", "webdataset"):  # and gric-ray reads its own copies
        assert len(data.listed(tmp_path / f"as-{format}", tmp_path / f"listing-{format}")) == 3


def test_excluded_embeddings_stay_out_of_later_commands(tmp_path, warned):
    data.write_embeddings(tmp_path / "e/a.parquet", data.blobs(60))
    data.write_embeddings(tmp_path / "e/other-model.parquet", data.blobs(9, 1, d=8))
    out, flags = tmp_path / "out", ["--model", "none", "--exclude", "0-1?", "--exclude", "other-*"]
    assert main(["audit", str(tmp_path / "e"), "--out", str(out), *flags]) == 0
    assert "--exclude leaves out 10 images and 1 whole file of the set data." in gric_ray.Result(out).run["notes"]
    clean = kept(out)
    assert clean | folders.ids(gric_ray.export(out)) == {f"0-{n}" for n in range(60) if not 10 <= n < 20}
    settings = Settings(model="none", detectors="knn", exclude=["0-2?"])
    gric_ray.fit(out, out=tmp_path / "fit", settings=settings)
    assert folders.ids(gric_ray.Result(tmp_path / "fit").scores("id")) == clean - {f"0-2{n}" for n in range(10)}
    assert not any("out of date" in message for message in warned)
    with pytest.raises(InputError, match="--exclude leaves no images"):
        gric_ray.fit(out, out=tmp_path / "fit", settings=replace(settings, exclude="0-*"))
    with pytest.raises(InputError, match="is embeddings, not images"):
        gric_ray.export(out, copy_to=tmp_path / "copy", format="same")
