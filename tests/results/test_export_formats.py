"""Copies in the formats folders, webdataset and parquet, read by the tools that they are for."""

import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gric_ray
from gric_ray import InputError
from gric_ray.cli import main
from gric_ray.engine.cluster import tasks
from gric_ray.jobs.export import copy_dataset
from gric_ray.results.export import shuffling
from tests.support import data, exports, folders
from tests.support.exports import labels_by_pixels, load_dataset, photo, pixels
from tests.support.folders import contents

FIRST = {f"{label}/v1.{n}.png": photo([n, len(label)]) for label in ("cat", "horse", "kangaroo") for n in range(4)}
SECOND = {"cat/v1.0.png": photo(20), "cat/v1.1.png": photo(21), "kangaroo/v1.1.jpeg": photo(22, "JPEG")}
DECISIONS = {"horse/v1.0.png": "remove", "horse/v1.2.png": "cat"}


def expected(*sources):
    labels = {pixels(image): DECISIONS.get(id_, id_.split("/")[0]) for some in sources for id_, image in some.items()}
    return {image: label for image, label in labels.items() if label != "remove"}


@pytest.fixture(scope="module")
def pets(local_ray, settings, tmp_path_factory):
    root = tmp_path_factory.mktemp("pets")
    sets = {name: data.write_folder(root / name, files) for name, files in {"a": FIRST, "b": SECOND}.items()}
    with folders.encoding_in_process(), folders.without_charts():
        return exports.audited(root, settings, sets, DECISIONS.get)


@pytest.mark.parametrize(("format", "builder"), [("folders", "imagefolder"), ("parquet", "parquet")])
def test_datasets_reads_splits_of_pooled_sets_with_one_numbering(pets, tmp_path, format, builder):
    assert copy_dataset(pets.split(), tmp_path / "copy", format) == 14
    splits = load_dataset(builder, tmp_path / "copy")
    assert {name: len(split) for name, split in splits.items()} == {"train": 11, "validation": 3}
    assert splits["validation"].features["label"].names == ["cat", "horse", "kangaroo"]
    assert labels_by_pixels(splits["train"]) | labels_by_pixels(splits["validation"]) == expected(FIRST, SECOND)


def test_both_readers_of_webdataset_get_the_right_labels(pets, tmp_path, warned):
    import webdataset

    copy_dataset(pets.split(), tmp_path / "copy", "webdataset")
    assert any("all are named .png" in message for message in warned)
    names = json.loads((tmp_path / "copy/dataset_info.json").read_text())["features"]["cls"]["names"]
    shards = sorted(map(str, tmp_path.glob("copy/*/*.tar")))
    stream = webdataset.WebDataset(shards, shardshuffle=False)
    assert {sample["png"] for sample in stream} <= {*FIRST.values(), *SECOND.values()}
    samples = list(stream.decode("pil").to_tuple("png", "cls"))
    assert {pixels(image): names[number] for image, number in samples} == expected(FIRST, SECOND)
    rows = [row for split in load_dataset("webdataset", tmp_path / "copy").values() for row in split]
    assert {pixels(row["png"]): names[row["cls"]] for row in rows} == expected(FIRST, SECOND)
    assert all(row["json"]["label"] == names[row["cls"]] for row in rows)


def test_shards_mix_the_classes_and_a_killed_copy_resumes(pets, tmp_path, monkeypatch):
    monkeypatch.setattr(shuffling, "SHARD_IMAGES", 4)
    whole, target = contents(pets.copy("webdataset", tmp_path / "whole", sets=["a"])), tmp_path / "copy"
    with folders.killed_after(2, target):
        pets.copy("webdataset", target, sets=["a"])
    assert sorted(contents(target)) == ["INCOMPLETE.txt", "shard-000000.tar"]
    with pytest.raises(InputError, match="in another format"):
        pets.copy("parquet", target, sets=["a"])
    written = (target / "shard-000000.tar").stat().st_mtime_ns
    assert contents(pets.copy("webdataset", target, sets=["a"])) == whole
    assert (len(whole), (target / "shard-000000.tar").stat().st_mtime_ns) == (4, written)
    for shard in target.glob("*.tar"):
        with tarfile.open(shard) as tar:
            assert len({tar.extractfile(member).read() for member in tar if member.name.endswith(".cls")}) > 1


def test_a_large_copy_runs_on_workers_and_to_a_url(pets, tmp_path, monkeypatch):
    here = contents(pets.copy("parquet", tmp_path / "here"))
    monkeypatch.setattr(tasks, "MAX_DRIVER_ROWS", 0)
    pets.copy("parquet", f"local://{tmp_path}/there")
    assert contents(tmp_path / "there") == here
    assert sorted(here) == ["a/shard-000000.parquet", "b/shard-000000.parquet"]


def test_a_table_keeps_its_class_numbers_and_columns(in_process, settings, tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["zebra", "unused", "ant"]}}
    columns = {"image": [photo(n) for n in range(4)], "label": [0, 2, 2, -1], "split": [None, 1, 2, 3]}
    table = pa.table(columns).replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, tmp_path / "t.parquet")
    audit = exports.audited(tmp_path, settings, tmp_path / "t.parquet", {"t.parquet/1": "0"}.get, keep_columns="split")
    assert list(contents(audit.copy("parquet"))) == ["shard-000000.parquet"]
    rows = load_dataset("parquet", tmp_path / "as-parquet", split="train").sort("id")
    assert rows.features["label"].names == ["zebra", "unused", "ant"]
    assert (list(rows["label"]), list(rows["split"])) == ([0, 0, 2, -1], [None, 1, 2, 3])
    rows = load_dataset("webdataset", audit.copy("webdataset"), split="train")
    assert {pixels(row["png"]): row["cls"] for row in rows} == {
        pixels(photo(n)): c for n, c in enumerate([0, 0, 2, -1])
    }


def test_a_subfolder_of_a_class_does_not_pass_for_one(in_process, settings, tmp_path):
    files = {"cat/0.png": photo(0), "cat/tom/0.png": photo(1), "dog/rex/0.png": photo(2)}
    copy = exports.audited(tmp_path, settings, data.write_folder(tmp_path / "pets", files)).copy(None)
    assert contents(copy).items() > files.items()
    rows = load_dataset("imagefolder", copy, split="train")
    assert labels_by_pixels(rows) == {pixels(image): id_[:3] for id_, image in files.items()}


def test_a_format_needs_a_copy(pets, capsys):
    assert main(["export", str(pets.result.folder), "--format", "parquet"]) == 1
    assert "--format needs --copy-to" in capsys.readouterr().err
    with pytest.raises(InputError, match="unknown format 'tfrecord'"):
        gric_ray.export(pets.result.folder, copy_to="unused", format="tfrecord")
