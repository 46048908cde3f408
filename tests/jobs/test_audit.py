import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import ImageEnhance
from safetensors.numpy import load_file, save_file

import gric_ray
from gric_ray import InputError, Settings
from gric_ray.cli import main
from gric_ray.data.rows import Batch
from gric_ray.jobs import model_trial
from tests.support import audits, data

pytestmark = pytest.mark.usefixtures("in_process")

STRAYS = [f"red/{data.MARKUP}{n}.png" for n in range(3)]


def rows_of(result, name):
    return {row["id"]: row for row in result.findings(name).to_pylist()}


def sources_of(result):
    return {name: record["source"] for name, record in result.run["audits"].items()}


def test_every_planted_fault_is_found_with_its_reason(audited):
    train, test = rows_of(audited, "train"), rows_of(audited, "test")
    assert [train[name]["is_stray"] for name in STRAYS] == [True] * 3
    assert train["green/misfiled.png"]["reason"] == "looks like blue, not green"
    assert (train["blue/blank.png"]["quality"][0], train["blue/blank.png"]["is_stray"]) == ("blank", False)
    groups = {}
    for row in (*train.values(), *test.values()):
        groups.setdefault(row["duplicate_group"], {})[row["id"]] = row["is_duplicate"]
    del groups[None]
    assert sorted(groups.values(), key=min) == [
        {"blue/conflict.png": True, "green/001.png": False},
        {"green/005.png": False, "green/leak.jpg": True},
        {"red/000.png": False, "red/small.jpg": True, "red/twin.png": True},
    ]
    assert train["red/twin.png"]["reason"] == "an exact copy of red/000.png"
    assert test["green/leak.jpg"]["reason"] == "a copy of green/005.png in train"
    assert [name for name, row in train.items() if row["is_leak"]] == ["green/005.png"]
    assert [name for name, row in train.items() if row["is_label_conflict"]] == ["blue/conflict.png", "green/001.png"]
    assert not train["green/001.png"]["is_clean"]
    assert train["green/005.png"]["scene_group"] == test["green/leak.jpg"]["scene_group"] is not None
    record = audited.run["audits"]["train"]
    assert (record["listed"], record["audited"], record["failed"]) == (98, 97, 1)
    assert record["clean"] == sum(row["is_clean"] for row in train.values()) >= 85
    assert sorted(path.name for path in Path(audited.folder, "work").iterdir()) == []


def test_export_selects_by_kind_and_the_rest_is_kept(audited):
    def ids(**options):
        return set(gric_ray.export(audited.folder, **options)["id"].to_pylist())

    assert ids(kinds=["duplicate"]) == {"blue/conflict.png", "green/leak.jpg", "red/small.jpg", "red/twin.png"}
    assert ids(kinds=["leak", "blank"], sets=["train"]) == {"green/005.png", "blue/blank.png"}
    assert ids(kept=True) == {*rows_of(audited, "train"), *rows_of(audited, "test")} - ids()
    assert all(Path(path).exists() for path in gric_ray.export(audited.folder)["path"].to_pylist())
    with pytest.raises(InputError, match="takes no rate"):
        ids(false_alarm_rate=0.1)


def test_a_fit_trusts_what_the_audit_kept_and_encodes_nothing(audited, settings, tmp_path):
    with pytest.raises(InputError, match="holds audits of train, test; name one"):
        gric_ray.fit(audited.folder, out=tmp_path / "refused", settings=settings)
    out = shutil.copytree(audited.folder, tmp_path / "out")
    result = gric_ray.run(out / "audit/set=train", id_test=out / "audit/set=test", out=out, settings=settings)
    kinds = ["stray", "wrong_label", "duplicate", "label_conflict", "quality"]
    kept = gric_ray.export(out, kinds=kinds, sets=["train"], kept=True)
    assert set(result.scores("id")["id"].to_pylist()) == set(kept["id"].to_pylist())
    assert "encoding" not in result.run
    assert result.run["audits"] == audited.run["audits"]
    assert 'alt="red/0' in (out / "report.html").read_text().partition("most suspicious")[2]


def test_embeddings_of_another_command_get_their_statistics_and_a_rerun_encodes_what_is_new(
    audited, settings, tmp_path
):
    sets = {name: shutil.copytree(source, tmp_path / name) for name, source in sources_of(audited).items()}
    gric_ray.embed(sets, out=tmp_path / "out", settings=settings)
    result = gric_ray.audit(sets, out=tmp_path / "out", settings=settings)
    assert result.run["encoding"] == {}
    data.assert_same_scores(result.findings("train"), audited.findings("train"))

    shutil.copy(sets["train"] / "blue/010.png", sets["test"] / "blue/again.png")
    result = gric_ray.audit(sets, out=tmp_path / "out", settings=settings)
    assert (result.run["encoding"]["images"], result.run["audits"]["test"]["findings"]["leak"]) == (1, 2)
    assert len(list((tmp_path / "out/history").iterdir())) == 1

    gric_ray.audit(sets, out=tmp_path / "out", settings=replace(settings, ignore_labels=True))
    _, entry = sorted((tmp_path / "out/history").iterdir())
    assert gric_ray.Result(entry).run["audits"]["train"]["findings"]["wrong_label"] > 0


def test_stored_embeddings_alone_give_strays_labels_and_likely_copies(local_ray, tmp_path, capsys):
    rows, strays = data.blobs(300, d=64), data.blobs(5, 1, d=64, world=1)
    rows.labels[2:5] = np.where(rows.labels[2:5] == "c0", "c1", "c0")
    copies = Batch(np.array(["a", "b"], object), rows.labels[10:12], rows.features[10:12] + 0.05)
    source = data.write_embeddings(tmp_path / "day=3/x.parquet", Batch.concatenate([rows, strays, copies]))
    assert main(["audit", str(source), "--out", str(tmp_path / "out")]) == 0
    assert "duplicates 2" in " ".join(capsys.readouterr().out.split())
    found = rows_of(gric_ray.Result(tmp_path / "out"), "data")
    assert found["a"]["reason"] == "a likely copy of 0-10"
    assert all(found[name]["is_stray"] and found[name]["stray_group"] for name in strays.ids)
    assert [name for name, row in found.items() if row["is_wrong_label"]] == ["0-2", "0-3", "0-4"]

    data.write_embeddings(source, rows)
    with pytest.raises(InputError, match="have changed since"):
        gric_ray.fit(tmp_path / "out", out=tmp_path / "fit")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (data.blobs(1), {}),
        (data.blobs(200, classes=1), {}),
        (Batch.of(data.blobs(200).features, range(200)), {}),
        (Batch.of(np.ones((40_000, 16), np.float32)), {"duplicate": 39_999}),
    ],
    ids=["one image", "one class", "one image a class", "all alike"],
)
def test_degenerate_collections(local_ray, tmp_path, rows, expected):
    result = gric_ray.audit(data.write_embeddings(tmp_path / "x.parquet", rows), out=tmp_path / "out")
    counts = result.run["audits"]["data"]["findings"]
    assert counts.pop("stray") <= 0.05 * min(len(rows), 200)
    assert {kind: count for kind, count in counts.items() if count} == expected
    assert np.isfinite(pq.read_table(tmp_path / "out/audit/set=data")["stray_score"]).all()


def test_another_shot_leaks_but_stays_and_a_small_set_is_judged_by_itself(settings, tmp_path):
    shots = data.shots(7, data.COLOURS["red"])
    train = data.scenes(5) | {"red/shot.png": shots[0]}
    night = {f"{n}.png": data.encoded(ImageEnhance.Brightness(data.scene(n)).enhance(0.15)) for n in range(20, 24)}
    sets = {"train": train, "test": {"red/shot.png": shots[1]}, "night": night}
    sets = {name: data.write_folder(tmp_path / name, files) for name, files in sets.items()}
    result = gric_ray.audit(sets, out=tmp_path / "out", settings=settings)
    shot = rows_of(result, "test")["red/shot.png"]
    assert shot["scene_group"] == rows_of(result, "train")["red/shot.png"]["scene_group"] is not None
    assert (shot["is_leak"], shot["duplicate_group"], shot["is_duplicate"]) == (True, None, False)
    assert shot["reason"].endswith("shows the same scene as an image in another set")
    assert gric_ray.export(result.folder, kinds=["leak"])["id"].to_pylist() == ["red/shot.png"] * 2
    assert result.run["audits"]["night"]["findings"]["quality"] == 0
    assert "Labels of train." in (tmp_path / "out/report.html").read_text()
    assert main(["export", result.folder, "--kind", "same_scene", "--to", str(tmp_path / "shots.parquet")]) == 0
    assert pq.read_table(tmp_path / "shots.parquet")["scene_group"].to_pylist() == [shot["scene_group"]] * 2
    audits.decide(result.folder, "test", {"red/shot.png": "remove"})
    again = gric_ray.audit(sets, out=result.folder, settings=replace(settings, decisions=result.folder))
    assert "1 decision gives 0 removed and 0 kept examples." in again.run["notes"]


def test_a_users_column_called_scene_group_is_kept_beside_ours(tmp_path):
    rows, scenes = data.blobs(40), [f"room {n % 10}" for n in range(40)]
    columns = {"id": list(map(str, range(40))), "embedding": rows.features.tolist(), "scene_group": scenes}
    source, settings = data.write_parquet(tmp_path / "in.parquet", columns), Settings(keep_columns="scene_group")
    out = gric_ray.audit(source, out=tmp_path / "out", settings=settings).folder
    kept = gric_ray.export(out, kept=True).to_pylist()
    assert [row["source_scene_group"] for row in kept] == [scenes[int(row["id"])] for row in kept]
    assert not {row["scene_group"] for row in kept} & set(scenes)
    split = gric_ray.split(out, group_by="scene_group").to_pylist()
    assert len({(scenes[int(row["id"])], row["split"]) for row in split}) == 10


@pytest.mark.parametrize("case", ["transparent-icons", "subjects-on-white", "masks-beside-splits"])
def test_publicly_reported_false_findings_are_not_made(settings, tmp_path, case):
    if not data.SHARED.exists():
        pytest.skip("the generator of reported inputs in ../shared is absent")
    tool, photos = data.SHARED / "tools/make_reported_inputs.py", data.SHARED / "data/grocery/fit"
    subprocess.run([sys.executable, tool, photos, tmp_path / "in"], check=True)
    expected = json.loads((tmp_path / "in/expected.json").read_text())[case]["expected"]["data"]
    result = gric_ray.audit(tmp_path / "in" / case, out=tmp_path / "out", settings=settings)
    rows = rows_of(result, "data")
    assert not any(row["duplicate_group"] for row in rows.values())
    for kind, ids in expected.get("without", {}).items():
        assert not set(ids) & set(gric_ray.export(result.folder, kinds=[kind])["id"].to_pylist())
    if "labels" in expected:
        assert {id_: row["label"] for id_, row in rows.items()} == expected["labels"]


@pytest.mark.parametrize("in_a_tar", [False, True])
def test_model_auto_takes_the_best_predictor_of_labels_and_keeps_it(settings, tmp_path, monkeypatch, capsys, in_a_tar):
    blind = shutil.copytree(settings.model, tmp_path / "blind")
    weights = load_file(blind / "model.safetensors")
    weights |= {name: 0 * values for name, values in weights.items() if "patch_embedding" in name}
    save_file(weights, blind / "model.safetensors", {"format": "pt"})
    monkeypatch.setattr(model_trial, "CANDIDATES", (str(blind), str(tmp_path / "gone"), str(settings.model)))
    source = (data.write_tar if in_a_tar else data.write_folder)(tmp_path / ("in" + ".tar" * in_a_tar), data.scenes(6))
    command = ["audit", str(source), "--model", "auto", "--out", str(tmp_path / "out")]
    assert main(command) == 0
    printed = capsys.readouterr()
    assert f"--model auto takes {settings.model}, which predicts the labels of 18 images best" in printed.err
    assert f"--model auto leaves out {tmp_path / 'gone'}" in printed.err
    assert "Labels of data: Out-of-fold predictions match 100% of 18 labels" in printed.out
    assert main(command) == 0
    assert "tries no models" in capsys.readouterr().err
    assert main(["embed", f"x={source}", *command[2:]]) == 1
    assert "only audit takes --model auto" in capsys.readouterr().err


def test_an_audit_in_a_bucket(audited, settings, s3):
    sets = {name: s3.upload(Path(source), f"audit/{name}") for name, source in sources_of(audited).items()}
    result = gric_ray.audit(sets, out="s3://bucket/audit/out", settings=settings)
    data.assert_same_scores(result.findings("test"), audited.findings("test"))
    gric_ray.export(result.folder, sets=["test"], copy_to="s3://bucket/audit/clean")
    assert len(s3.fs.find("bucket/audit/clean")) == result.run["audits"]["test"]["clean"]
