import json
import shutil
from dataclasses import replace

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gric_ray
from gric_ray import InputError, Settings, TooManyFailuresError
from gric_ray.data.rows import Batch
from gric_ray.detection.fitting.statistics import Statistics
from gric_ray.engine.cluster import reduce
from tests.support import data, models
from tests.support.data import assert_same_scores, by_id, discover

pytestmark = pytest.mark.usefixtures("local_ray")


def counts(result, *names):
    return {name: [record[key] for key in names] for name, record in result.run["sets"].items()}


def test_the_output_is_the_contract(reference):
    out = reference.folder
    assert counts(reference, "listed", "scored", "failed") == {
        "id": [90, 90, 0],
        "id_test": [30, 30, 0],
        "new": [24, 24, 0],
    }
    scores = pd.read_parquet(f"{out}/scores/set=new")
    verdicts = ["id", "label", "predicted_label", "ood_score", "p_value", "is_ood"]
    methods = ["score_fused", "score_gric", "score_mcm", "score_mahalanobis"]
    assert list(scores) == [*verdicts, *methods, "q_value", "stray_group"]
    assert sorted(scores.id) == sorted(data.strays(24))
    assert scores.is_ood.all()
    assert pq.read_table(f"{out}/embeddings/set=id").schema.field("embedding").type == pa.list_(pa.float32(), 24)
    assert duckdb.sql(f"select count(*), count(distinct \"set\" || id) from '{out}/scores/*/*.parquet'").fetchall() == [
        (144, 144)
    ]
    metrics = pd.read_parquet(f"{out}/metrics.parquet")
    assert list(metrics) == ["detector", "set", "auroc", "fpr95", "fpr95_ood_positive", "aupr_in", "aupr_out"]
    assert metrics.set_index("detector").auroc["fused"] == 1
    test = reference.scores("id_test").to_pandas()
    assert reference.run["sets"]["id_test"]["accuracy"] == (test.label == test.predicted_label).mean()
    assert (
        reference.run["sets"]["new"]["drift"]["p_value"] < 0.01 < reference.run["sets"]["id_test"]["drift"]["p_value"]
    )


def test_each_checked_set_has_a_verdict(reference):
    assert (reference.verdict("new").kind, reference.verdict("id_test").kind) == ("shift", "normal")
    assert reference.verdict("new").strays_estimate == 24


def test_folder_tar_parquet_and_list_forms_score_alike(reference, images, settings, tmp_path):
    trusted, new = data.colours(30), data.strays(24)
    for shard in range(3):
        members = dict(list(trusted.items())[shard::3])
        labels = {name.replace(".png", ".cls"): name.split("/")[0].encode() for name in members}
        data.write_tar(tmp_path / f"shard-{shard:03}.tar", labels | members)
    rows = [{"bytes": contents, "path": name} for name, contents in new.items()]
    (tmp_path / "list.csv").write_text("path\n" + "\n".join(new))
    sets = {
        "folder": images / "new",
        "tar": data.write_tar(tmp_path / "new.tar", new),
        "parquet": data.write_parquet(tmp_path / "new.parquet", {"image": rows}, row_group_size=7),
        "list": tmp_path / "list.csv",
        "embeddings": f"{reference.folder}/embeddings/set=new",
    }
    settings = replace(settings, list_root=images / "new")
    result = gric_ray.run(tmp_path / "shard-{000..002}.tar", score=sets, out=tmp_path / "out", settings=settings)
    for name in sets:
        table = result.scores(name)
        ids = [id_.rpartition("/")[2] for id_ in table["id"].to_pylist()]
        assert_same_scores(table.set_column(0, "id", [ids]), reference.scores("new"))
    page = (tmp_path / "out/report.html").read_text()
    assert 'alt="new.tar/0' in page
    assert 'alt="new.parquet/0' in page
    assert 'alt="shard-00' in page


@pytest.mark.usefixtures("in_process")
def test_a_rerun_encodes_only_what_changed_and_equals_a_fresh_run(reference, images, settings, tmp_path):
    root, out = shutil.copytree(images, tmp_path / "images"), shutil.copytree(reference.folder, tmp_path / "out")

    def run(out, **changes):
        sets = {"score": {"new": root / "new"}, "id_test": root / "id_test"}
        return gric_ray.run(root / "id", out=out, settings=replace(settings, **changes), **sets)

    mine = [out / "notes.txt", out / "embeddings/set=new/mine.txt", out / "scores/set=new/part-mine.txt"]
    for path in mine:
        path.write_text("mine")
    other = run(out, detectors=("knn", "mcm"), template="an image of {name}", keep_classes=_list(tmp_path, "red\nblue"))
    assert counts(other, "encoded", "scored", "ignored") == {
        "id": [0, 60, 30],
        "id_test": [0, 20, 10],
        "new": [0, 24, 0],
    }

    (root / "id/red/000.png").unlink()
    data.write_folder(
        root, {"id/red/001.png": data.strays(1)["000.png"], "new/more.png": data.colours(1)["red/000.png"]}
    )
    (root / "new/003.png").write_bytes(b"no longer an image")
    damaged = min((out / "embeddings/set=id_test").glob("*.parquet"))
    lost = pq.read_metadata(damaged).num_rows
    damaged.write_bytes(b"")
    again, fresh = run(out), run(tmp_path / "fresh")
    assert counts(again, "encoded", "scored", "failed") == {
        "id": [1, 89, 0],
        "id_test": [lost, 30, 0],
        "new": [2, 24, 1],
    }
    for name in fresh.run["sets"]:
        assert_same_scores(again.scores(name), fresh.scores(name))
    assert all(path.read_text() == "mine" for path in mine)
    assert counts(run(out), "encoded", "failed")["new"] == [0, 1]


def _list(folder, text):
    (folder / "list.txt").write_text(text)
    return folder / "list.txt"


@pytest.mark.usefixtures("in_process")
def test_a_saved_detector_scores_on_later_days_into_one_folder(reference, images, tmp_path):
    detector = f"{reference.folder}/detector"
    gric_ray.score(detector, {"monday": images / "new"}, out=tmp_path)
    result = gric_ray.score(detector, {"id_test": f"{reference.folder}/embeddings/set=id_test"}, out=tmp_path)
    assert_same_scores(result.scores("monday"), reference.scores("new"))
    assert result.metrics["auroc"] == reference.metrics["auroc"]
    assert "nearest trusted: " in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("in_process")
def test_another_model_or_precision_is_refused(reference, images, settings, tmp_path):
    other, out = (
        Settings(model=models.clip(tmp_path / "other", seed=1)),
        shutil.copytree(reference.folder, tmp_path / "out"),
    )
    for changed in (other, replace(settings, precision="int8")):
        with pytest.raises(InputError, match="choose another --out"):
            gric_ray.run(images / "id", out=out, settings=changed)
        with pytest.raises(InputError, match="needs"):
            gric_ray.score(reference.detector, {"new": images / "new"}, out=tmp_path / "later", settings=changed)
    assert gric_ray.Result(out).run == reference.run

    gric_ray.embed({"new": images / "new"}, out=tmp_path / "int8", settings=replace(settings, precision="int8"))
    with pytest.raises(InputError, match=r"int8.*the detector needs.*fp32"):
        gric_ray.score(reference.detector, {"new": tmp_path / "int8/embeddings/set=new"}, out=tmp_path / "later")


def test_a_folder_with_someone_elses_report_is_refused(images, settings, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        gric_ray.run(images / "id", out=tmp_path, settings=settings)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_unknown_label_fails_before_anything_is_encoded(images, settings, tmp_path):
    with pytest.raises(InputError, match="unknown label in the set id: 'green'"):
        gric_ray.run(
            images / "id", out=tmp_path / "out", settings=replace(settings, classes=_list(tmp_path, "red\nblue"))
        )
    assert not (tmp_path / "out/embeddings").exists()


@pytest.mark.usefixtures("in_process")
def test_a_classifier_with_odin_and_masking(images, tmp_path):
    settings = Settings(model=models.resnet(tmp_path / "resnet"), detectors="odin+gm,pca_react,energy+gm,fused")
    result = gric_ray.run(images / "id", score={"new": images / "new"}, out=tmp_path / "out", settings=settings)
    scores = result.scores("id")
    assert set(scores["predicted_label"].to_pylist()) <= set(data.COLOURS)
    assert all(-0.34 < score < -1 / 3 for score in scores["ood_score"].to_pylist())
    assert np.isin(result.detector.calibration["odin+gm"], scores["score_odin+gm"]).all()
    with pytest.raises(InputError, match="needs images"):
        gric_ray.score(result.detector, {"new": tmp_path / "out/embeddings/set=new"}, out=tmp_path / "later")


def test_unlabelled_embeddings_of_no_known_model_with_bad_rows(tmp_path):
    rows = Batch.of(data.blobs(300).features)
    rows.features[5, 0] = np.inf
    data.write_embeddings(tmp_path / "id/a.parquet", rows)
    (tmp_path / "id/b.parquet").write_bytes(b"cut")
    new = data.write_embeddings(tmp_path / "new.parquet", data.blobs(30, 1, world=1))
    result = gric_ray.run(tmp_path / "id", score={"new": new}, out=tmp_path / "out")
    assert counts(result, "listed", "scored", "failed", "incomplete")["id"] == [301, 299, 2, ["b.parquet"]]
    assert sorted(by_id(result.errors("id"), "reason")) == ["5", "b.parquet"]
    assert result.run["sets"]["new"]["flagged"] == 30
    assert result.scores("new")["predicted_label"].null_count == 30


def test_the_same_fit_in_other_pieces_keeps_the_scores_of_earlier_sets(tmp_path):
    for number in range(4):
        data.write_embeddings(tmp_path / f"id/{number}.parquet", data.blobs(100, number))
    new = data.write_embeddings(tmp_path / "new.parquet", data.blobs(30, 9))
    first = gric_ray.run(tmp_path / "id", score={"monday": new}, out=tmp_path / "out").scores("monday")
    (tmp_path / "id/0.parquet").rename(tmp_path / "id/9.parquet")
    assert gric_ray.run(tmp_path / "id", out=tmp_path / "out").scores("monday") == first


def test_the_distributed_statistics_equal_numpys(tmp_path):
    rows = data.blobs(700)
    for number, piece in enumerate(np.split(np.random.default_rng(0).permutation(700), [1, 90, 91, 300, 520])):
        data.write_embeddings(tmp_path / f"{number}.parquet", rows[piece], row_group_size=64)
    embeddings = reduce.DistributedRows(discover(str(tmp_path)).embeddings.files, min_rows_per_task=1, fan_in=2)
    found = embeddings.reduce(lambda batch: Statistics.of(batch.features, batch.labels), Statistics.merge)
    np.testing.assert_allclose(found.covariance, np.cov(rows.features.T.astype(float), bias=True), atol=1e-12)


def test_too_many_failures_stop_the_job_and_name_the_commonest_cause(settings, tmp_path):
    contents = data.strays(6) | {"a.png": b"", "b.png": b"", "c.png": b"<html>"}
    sets, strict = {"new": data.write_folder(tmp_path / "new", contents)}, replace(settings, max_failed_share=0.3)
    with pytest.raises(TooManyFailuresError, match=r"3 of the 9 images of the set new .* for 2: the file is empty"):
        gric_ray.embed(sets, out=tmp_path / "out", settings=strict)
    assert not (tmp_path / "out/run.json").exists()


@pytest.mark.usefixtures("in_process")
def test_every_messy_file_has_its_outcome_in_a_folder_in_a_tar_and_on_s3(reference, messy, s3, tmp_path):
    root, expected = messy / "images", json.loads((messy / "expected.json").read_text())
    tar = data.write_tar(tmp_path / "m.tar", {name: (root / name).read_bytes() for name in expected})
    sets = {"folder": root, "tar": tar, "s3": s3.upload(root, "messy")}
    result = gric_ray.score(reference.detector, sets, out=tmp_path / "out")
    for name in sets:
        prefix = "m.tar/" if name == "tar" else ""
        wanted = {
            o: sorted(prefix + n for n, e in expected.items() if e["outcome"] == o)
            for o in ("scored", "error", "ignored")
        }
        assert sorted(result.scores(name)["id"].to_pylist()) == wanted["scored"]
        assert sorted(result.errors(name)["id"].to_pylist()) == wanted["error"]
        assert counts(result, "listed", "ignored")[name] == [
            len(wanted["scored"] + wanted["error"]),
            len(wanted["ignored"]),
        ]
        vectors = by_id(pq.read_table(tmp_path / f"out/embeddings/set={name}"), "embedding")
        for path, entry in expected.items():
            if "like" in entry:
                np.testing.assert_allclose(
                    vectors[prefix + path], vectors[prefix + entry["like"]], atol=0.01, err_msg=path
                )
