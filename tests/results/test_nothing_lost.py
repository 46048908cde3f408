"""Ways in which a result folder is used again, none of which may cost a result."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import gric_ray
from gric_ray import InputError, Result, Settings
from gric_ray.cli import main
from tests.engine.test_faults import as_undisturbed, copy_with_faults
from tests.jobs.test_job import counts
from tests.support import data, processes
from tests.support.data import assert_same_scores, by_id

pytestmark = pytest.mark.usefixtures("local_ray")


@pytest.fixture
def out(reference, tmp_path):
    return shutil.copytree(reference.folder, tmp_path / "out")


def test_a_new_rate_only_flags_again(reference, out, images, settings):
    result = gric_ray.run(images / "id", out=out, settings=replace(settings, false_alarm_rate=0.5))
    before, after = reference.scores("id_test"), result.scores("id_test")
    assert after.drop_columns("is_ood") == before.drop_columns("is_ood")
    assert after["is_ood"] == pc.less_equal(before["p_value"], 0.5) != before["is_ood"]
    assert result.run["sets"]["id_test"]["flagged"] == pc.sum(after["is_ood"]).as_py()
    assert (result.detector.false_alarm_rate, (out / "history").exists()) == (0.5, False)


def test_a_new_detector_moves_the_old_one_to_history_and_only_clean_deletes_it(
    reference, out, images, settings, capsys
):
    result = gric_ray.run(images / "id", out=out, settings=replace(settings, detectors=("knn",)))
    (entry,) = (out / "history").iterdir()
    assert (list(result.run["sets"]), any(str(entry) in note for note in result.run["notes"])) == (["id"], True)
    assert list(Result(entry).detector.methods) == list(reference.detector.methods)
    for name in reference.run["sets"]:
        assert Result(entry).scores(name) == reference.scores(name)
    assert gric_ray.export(entry) == gric_ray.export(reference.folder)

    (entry / "mine.txt").write_text("mine")
    before = set(out.rglob("*.*"))
    assert main(["clean", str(out), "--dry-run"]) == 0
    assert (entry.name in capsys.readouterr().out, set(out.rglob("*.*"))) == (True, before)
    gric_ray.clean(out)
    assert set(out.rglob("*.*")) == {path for path in before if entry not in path.parents} | {entry / "mine.txt"}
    with pytest.raises(InputError, match="not a result folder"):
        gric_ray.clean(images)


def test_embed_keeps_the_scores_of_its_set(reference, out, images, settings):
    result = gric_ray.embed({"new": images / "new"}, out=out, settings=settings)
    assert result.scores("new") == reference.scores("new")
    assert result.metrics == reference.metrics


def test_a_second_job_is_told_who_holds_the_folder(reference, images, tmp_path):
    new, out = copy_with_faults(images, tmp_path / "new", {23: "gated"}), tmp_path / "out"
    (new / "gate.txt").touch()
    with processes.started([*processes.GRIC_RAY, "score", reference.folder, f"new={new}", "--out", out]) as job:
        processes.wait_until(lambda: list(new.glob("waiting-*")), job)
        for rival in (lambda: gric_ray.score(reference.detector, {"b": new}, out=out), lambda: gric_ray.clean(out)):
            with pytest.raises(InputError, match=rf"is in use by the job of .*process {job.pid},"):
                rival()
        (new / "gate.txt").unlink()
        assert job.wait(120) == 0
    assert_same_scores(as_undisturbed(Result(out).scores("new")), reference.scores("new"))


def test_an_emptied_class_is_reported_and_its_embeddings_serve_again(reference, out, images, settings, tmp_path):
    trusted = shutil.copytree(images / "id", tmp_path / "id")
    (trusted / "red").rename(tmp_path / "unmounted")
    (trusted / "red").mkdir()
    result = gric_ray.run(trusted, out=out, settings=settings)
    assert any("30 images of the set id are gone" in note and "'red'" in note for note in result.run["notes"])
    assert len(pq.read_table(out / "set-aside/set=id")) == 30

    (tmp_path / "unmounted").replace(trusted / "red")
    result = gric_ray.run(trusted, out=out, settings=settings)
    assert counts(result, "encoded", "scored") == {"id": [0, 90]}
    assert_same_scores(result.scores("id"), reference.scores("id"))


def test_a_passing_read_error_keeps_the_stored_embedding(reference, out, images, tmp_path):
    new = shutil.copytree(images / "new", tmp_path / "new")
    (new / "003.png").rename(tmp_path / "away.png")
    (new / "003.png").symlink_to("003.png")  # asking for its size fails, as on a share that is down
    for _ in range(2):
        result = gric_ray.score(out, {"new": new}, out=out)
        assert counts(result, "encoded", "failed")["new"] == [0, 0]
        assert_same_scores(result.scores("new"), reference.scores("new"))
        if (tmp_path / "away.png").exists():
            (tmp_path / "away.png").replace(new / "003.png")


def test_an_old_result_inside_a_source_is_not_the_set(reference, tmp_path):
    new = data.write_folder(tmp_path / "new", data.strays(2))
    shutil.copytree(reference.folder, new / "old result")
    found = data.discover(new)
    assert (found.kind, found.label_counts.images) == ("files", 2)
    assert "results of an earlier job" in found.notes[0]
    for path in new.glob("*.png"):
        path.unlink()
    with pytest.raises(InputError, match="only the results of earlier jobs"):
        data.discover(new)


def test_a_folder_of_format_1_is_migrated_without_encoding(reference, images, settings, tmp_path):
    """Format 1 named parts for no shard, and cut them anywhere."""
    members = data.strays(24) | {"bad.png": b"?"}
    sets = {"folder": data.write_folder(tmp_path / "new", members), "tar": data.write_tar(tmp_path / "n.tgz", members)}
    out = tmp_path / "out"
    first = gric_ray.score(reference.detector, sets, out=out)
    expected = {name: first.scores(name) for name in sets}
    for kind in ("embeddings", "errors", "listing"):
        for folder in (out / kind).iterdir():
            rows = pq.read_table(folder)
            shutil.rmtree(folder)
            folder.mkdir()
            for number, piece in enumerate(filter(len, (rows[:7], rows[7:]))):
                pq.write_table(piece, folder / f"part-{number:020}.parquet")
    state = json.loads((out / "gric-ray.json").read_text())
    (out / "gric-ray.json").write_text(json.dumps(state | {"format": 1}))

    result = gric_ray.score(reference.detector, sets, out=out)
    assert counts(result, "encoded", "failed") == {"folder": [0, 1], "tar": [0, 1]}
    for name in sets:
        assert_same_scores(result.scores(name), expected[name])
    assert json.loads((out / "gric-ray.json").read_text())["format"] == 2


def test_the_scores_that_format_1_stored_outlive_a_new_day(tmp_path):
    stored = Path(__file__).parents[1] / "formats/1"
    out, before = shutil.copytree(stored, tmp_path / "out"), Result(stored).scores("new")
    sets = {"tuesday": stored / "embeddings/set=new"}
    result = gric_ray.score(out, sets, out=out, settings=Settings(false_alarm_rate=0.99))
    assert by_id(result.scores("new"), "ood_score") == by_id(before, "ood_score")
    assert result.run["sets"]["new"]["flagged"] == len(gric_ray.export(out, sets=["new"])) == 4
