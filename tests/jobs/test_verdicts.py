from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import gric_ray
from gric_ray import InputError, Settings
from gric_ray.cli import main
from gric_ray.data.embeddings.columns import embedding_array
from gric_ray.data.rows import Batch
from gric_ray.reporting.heat import painters
from gric_ray.results.folder import ResultFolder
from tests.support import data, models
from tests.support.data import assert_same_scores

pytestmark = pytest.mark.usefixtures("in_process")


def test_a_job_judges_and_adapts_as_a_detector_does(tmp_path, capsys):
    day = Batch.concatenate([data.blobs(200, 1), data.blobs(30, 2, world=1)])
    for number, rows in enumerate((day[:90], day[90:])):
        data.write_embeddings(tmp_path / f"day/{number}.parquet", rows)
    trusted, out = data.write_embeddings(tmp_path / "id.parquet", data.blobs(400)), tmp_path / "out"
    command = ["run", f"--id={trusted}", f"--score=day={tmp_path / 'day'}", f"--out={out}", "--model=none"]
    assert main([*command, "--adapt", "--false-discovery-rate=0.1"]) == 0
    result = gric_ray.Result(out)
    table, verdict = result.detector.judge(day.features, adapt=True, false_discovery_rate=0.1)
    assert_same_scores(
        result.scores("day").drop_columns(["label", "stray_group"]), table.add_column(0, "id", [list(day.ids)])
    )
    assert (result.verdict("day"), verdict.kind) == (verdict, "strays")
    assert f"day: {verdict}." in capsys.readouterr().out
    assert "has strays" in (out / "report.html").read_text()
    assert (
        len(gric_ray.export(out)) == np.sum(np.array(table["q_value"]) <= 0.1) == result.run["sets"]["day"]["flagged"]
    )
    assert len(gric_ray.export(out, false_alarm_rate=0.3)) == np.sum(np.array(table["p_value"]) <= 0.3)
    assert sum(row["images"] for row in result.run["detector"]["false_alarms_by_class"].values()) == 400
    with pytest.raises(InputError, match="verdicts on day"):
        result.verdict("id")


def test_a_job_says_when_adapting_would_help_and_when_it_did_not(tmp_path):
    trusted = data.write_embeddings(tmp_path / "id.parquet", data.blobs(300))
    days = {"clean": data.blobs(100, 1), "dirty": Batch.concatenate([data.blobs(100, 1), data.blobs(30, 2, world=1)])}
    sets = {name: data.write_embeddings(tmp_path / f"{name}.parquet", rows) for name, rows in days.items()}
    for adapt, words in (
        (False, "would help to find more of the strays in dirty,"),
        (True, "left the scores of clean"),
    ):
        result = gric_ray.run(trusted, score=sets, out=tmp_path / "out", settings=Settings(model="none", adapt=adapt))
        assert [words in note for note in result.run["notes"] if "--adapt" in note] == [True]


def test_a_calibration_set_counts_groups_and_leaves_out_those_of_the_fit(tmp_path):
    def frames(name, rows, first_video):
        columns = {"embedding": embedding_array(rows.features), "video": first_video + np.arange(len(rows)) // 10}
        return data.write_parquet(tmp_path / f"{name}.parquet", columns)

    trusted, settings = frames("id", data.blobs(200), 0), Settings(model="none", group_by="video")
    result = gric_ray.run(
        trusted, calibration=frames("held", data.blobs(300, 1), 15), out=tmp_path / "out", settings=settings
    )
    assert result.run["detector"]["calibration_images"] == 25
    assert any(note.startswith("Leaving out 50 calibration images in 5 groups") for note in result.run["notes"])
    with pytest.raises(InputError, match="every calibration image is in a group that the trusted set has too"):
        gric_ray.run(trusted, calibration=frames("seen", data.blobs(50, 1), 0), out=tmp_path / "out", settings=settings)


def test_groups_come_from_a_column_of_any_source_or_from_folders(reference, images, settings, tmp_path):
    contents = data.colours(30)
    columns = {
        "id": list(contents),
        "label": [name.split("/")[0] for name in contents],
        "Patient ID": np.arange(90) // 2,
    }
    vectors = data.by_id(pq.read_table(f"{reference.folder}/embeddings/set=id"), "embedding")
    listed = tmp_path / "list.csv"
    listed.write_text(
        "path;label;Patient ID\n" + "\n".join(";".join(map(str, row)) for row in zip(*columns.values(), strict=True))
    )
    sources = [
        listed,
        data.write_parquet(tmp_path / "i.parquet", columns | {"image": list(contents.values())}, row_group_size=7),
        data.write_parquet(
            tmp_path / "e.parquet", columns | {"embedding": embedding_array(np.array([vectors[n] for n in contents]))}
        ),
    ]
    settings = replace(settings, list_root=images / "id", group_by="patient id")
    for source in sources:
        with pytest.raises(InputError, match="no column 'site'"):
            gric_ray.fit(source, out=tmp_path / "refused", settings=replace(settings, group_by="site"))
        assert len(gric_ray.fit(source, out=tmp_path / source.stem, settings=settings).calibration["fused"]) == 45
    with pytest.raises(InputError, match="a column of a table, or folder"):
        gric_ray.fit(images / "id", out=tmp_path / "refused", settings=settings)
    by_folder = gric_ray.fit(listed, out=tmp_path / "list", settings=replace(settings, group_by="folder"))
    assert len(by_folder.calibration["fused"]) == 3


def test_patch_knn_finds_a_small_defect_and_shows_where(tmp_path):
    def cell(seed, *, defect=False):
        pixels = np.random.default_rng(seed).normal(120, 6, (32, 32, 3)).astype(np.uint8)
        pixels[8:14, 16:22] = 255 if defect else pixels[8:14, 16:22]
        return data.encoded(Image.fromarray(pixels))

    sets = {
        name: data.write_folder(tmp_path / name, {f"{n}.png": cell(n, defect=name == "bad") for n in seeds})
        for name, seeds in {"id": range(60), "good": range(100, 160), "bad": range(200, 210)}.items()
    }
    settings = Settings(model=models.dinov2(tmp_path / "model"), detectors="patch_knn,fused", precision="fp32")
    result = gric_ray.run(sets.pop("id"), score=sets, out=tmp_path / "out", settings=settings)
    assert (result.run["sets"]["bad"]["flagged"], result.verdict("good").kind) == (10, "normal")
    assert result.run["sets"]["good"]["flagged"] < 10

    folder = ResultFolder.open(result.folder)
    paint = painters(folder.results["scores"]["bad"], folder.layout, result.detector, ["200.png"])["200.png"]
    painted = paint(Image.new("RGB", (64, 64)))
    red = np.array(painted)[..., 0]
    assert red[22, 38] == red.max() > 100
