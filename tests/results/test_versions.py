"""Results belong to the files that they were made from, whatever later takes their set's name or their place."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import gric_ray
from gric_ray import InputError, audit, embed, fit, run, score
from gric_ray.cli import main
from tests.support import data, folders
from tests.support.folders import Reviewer, contents, ids, kept


def test_a_run_on_its_own_audits_keeps_their_listings_errors_and_pictures(project):
    out = project.out
    project.job(audit, {"train": project.a, "test": project.b})
    listing = contents(out / "listing")
    result = project.job(run, out / "audit/set=train", sets={"score": {"test": out / "audit/set=test"}})
    assert contents(out / "listing") == listing
    assert ids(result.errors("test")) == {"blue/broken.png"}
    for part, name in (("audit", "test"), ("scores", "test"), ("scores", "id")):
        assert Reviewer(out).picture(part, name, "red/001.png")
    assert gric_ray.export(out, sets=["test"], kept=True)["path"][0].as_py().startswith(f"{project.b}/")


def test_a_run_on_its_own_embeddings_keeps_their_listing_errors_and_pictures(project):
    project.job(fit, project.a)
    result = project.job(run, project.out / "embeddings/set=id", detectors=("knn",))
    assert ids(result.errors("id")) == {"red/broken.png"}
    assert Reviewer(project.out).picture("scores", "id", "red/001.png")
    assert project.job(run, project.a).run["sets"]["id"]["encoded"] == 0


def test_a_job_that_would_replace_its_own_input_is_refused_and_changes_nothing(project):
    project.job(audit, project.a)
    before = contents(project.out)
    with pytest.raises(InputError, match=f"is the audit that this one would replace.*{project.a}"):
        project.job(audit, project.out)
    with pytest.raises(InputError, match="is read from the embeddings of data"):
        project.job(run, project.out, sets={"score": {"data": project.b}})
    assert contents(project.out) == before


def test_a_refused_job_makes_no_folder(project):
    with pytest.raises(InputError, match="no source has that column"):
        project.job(audit, project.a, out=project.root / "new/deep/out", keep_columns="lens")
    assert not (project.root / "new").exists()


@pytest.mark.parametrize("target", ["mine.csv", "link.csv", "a/red/001.png", "out/run.json", "out/audit/list.csv"])
def test_an_export_never_overwrites_its_inputs_or_the_results(project, target, capsys):
    project.job(audit, project.a)
    table = folders.write_csv(project.root / "mine.csv", [{"id": "red/001.png", "decision": "remove"}])
    (project.root / "link.csv").symlink_to(table)
    before = contents(project.root)
    assert main(["export", str(project.out), "--decisions", str(table), "--to", str(project.root / target)]) == 1
    assert "choose a" in capsys.readouterr().err
    with pytest.raises(InputError, match="choose a"):
        gric_ray.export(project.out, decisions=table, to=project.root / target)
    assert contents(project.root) == before


def test_an_audit_keeps_its_own_files_when_its_name_is_given_to_others(project):
    project.job(audit, project.a)
    clean, result = kept(project.out), project.job(embed, {"data": project.b})
    assert f"The findings of the set data are still those of {project.a}." in result.run["notes"]
    gric_ray.clean(project.out)
    gric_ray.export(project.out, copy_to=project.root / "copy")
    assert contents(project.root / "copy") == {id_: (project.a / id_).read_bytes() for id_ in clean}
    with pytest.raises(InputError, match="audit it again"):
        project.job(fit, project.out)


@pytest.mark.parametrize("packed", [False, True], ids=["files", "tar"])
def test_a_file_that_was_replaced_since_the_audit_is_not_exported_as_clean(project, packed, warned):
    files, other = contents(project.a), (project.b / "red/001.png").read_bytes()
    project.job(audit, data.write_tar(project.root / "a.tar", files) if packed else project.a)
    (id_,) = [id_ for id_ in kept(project.out) if "red/001" in id_]
    if packed:
        data.write_tar(project.root / "a.tar", files | {"red/001.png": other})
    (project.a / "red/001.png").write_bytes(other)
    assert id_ not in kept(project.out)
    assert "out of date" in warned[-1]
    with pytest.raises(InputError, match=r"is incomplete.*has changed"):
        gric_ray.export(project.out, copy_to=project.root / "copy")
    assert other not in contents(project.root / "copy").values()


def test_files_that_only_got_a_new_time_are_still_the_same(project):
    project.job(audit, project.a)
    Reviewer(project.out).decide("audit", "data", {"red/001.png": "remove"})
    clean = kept(project.out)
    data.write_folder(project.a, contents(project.a))
    assert kept(project.out) == clean
    project.job(audit, project.a)
    assert "red/001.png" not in kept(project.out)


def test_a_set_whose_copies_were_in_another_is_not_exported_once_that_has_changed(project):
    both = {"a": project.a, "b": project.b}
    project.job(audit, both)
    assert "green/leak.png" not in kept(project.out, "b")
    (project.a / "green/005.png").unlink()
    result = project.job(audit, {"a": project.a})
    assert any("findings of the set b are out of date" in note for note in result.run["notes"])
    for use in (lambda: kept(project.out, "b"), lambda: project.job(fit, project.out / "audit/set=b")):
        with pytest.raises(InputError, match=f"audit them together, as gric-ray audit a={project.a} b="):
            use()
    assert "out of date" in Reviewer(project.out).get("folder")["notes"][0]
    project.job(audit, both)
    assert "green/leak.png" in kept(project.out, "b")


@pytest.mark.parametrize("move", ["parent", "folder", "deeper", "copy"])
def test_a_moved_folder_keeps_its_decisions_pictures_and_embeddings(project, tmp_path, move):
    project.job(audit, project.a)
    Reviewer(project.out).decide("audit", "data", {"red/001.png": "remove", "red/twin.png": "keep"})
    project.job(fit, project.out)
    clean, images = kept(project.out), project.a
    if move in ("parent", "copy"):
        root = (shutil.copytree if move == "copy" else shutil.move)(project.root, tmp_path / "renamed")
        out, images = root / "out", root / "a"
    else:
        out = shutil.move(project.out, tmp_path / "x/y/out" if move == "deeper" else project.root / "renamed")
    listed = gric_ray.export(out, kept=True)
    assert set(listed["path"].to_pylist()) == {f"{images}/{id_}" for id_ in clean}
    for part, name in (("audit", "data"), ("scores", "id")):
        assert Reviewer(out).picture(part, name, "red/002.png")
    assert Reviewer(out).get("beside", part="scores", set="id", id="red/002.png")["part"] == "trusted"
    assert project.job(audit, images, out=out).run["encoding"] == {}
    assert (kept(out), (out / "history").exists()) == (clean, False)


def test_images_that_moved_alone_keep_their_decisions_once_a_job_has_seen_them(project):
    project.job(audit, project.a)
    Reviewer(project.out).decide("audit", "data", {"red/001.png": "remove"})
    clean = kept(project.out)
    project.job(audit, project.a.rename(project.root / "photos"))
    assert kept(project.out) == clean
    assert Reviewer(project.out).picture("audit", "data", "red/002.png")


def test_a_copy_shows_that_it_is_unfinished_resumes_and_says_what_it_left_out(project, warned):
    project.job(audit, project.a)
    Reviewer(project.out).decide("audit", "data", {f"blue/{n:03}.png": "remove" for n in range(12)})
    target = project.root / "copy"
    with folders.killed_after(6, target):
        gric_ray.export(project.out, copy_to=target)
    first = {path: path.stat().st_mtime_ns for path in target.rglob("*.png")}
    assert (len(first), (target / "INCOMPLETE.txt").exists()) == (5, True)
    with pytest.raises(InputError, match="unfinished copy of other images"):
        gric_ray.export(project.out, copy_to=target, kinds=["blank"])

    gric_ray.export(project.out, copy_to=target)
    said = " ".join(warned)
    assert "12 removed by a decision, 1 failed" in said
    assert "has no image of these classes: 'blue'" in said
    assert contents(target) == {id_: (project.a / id_).read_bytes() for id_ in kept(project.out)}
    assert {path: path.stat().st_mtime_ns for path in first} == first


def test_the_decoding_mode_is_recorded_and_followed(project):
    detector = project.job(fit, project.a, decoding="exact")
    stored = pq.read_schema(next((project.out / "embeddings/set=id").iterdir())).metadata[b"gric_ray.encoder"]
    assert json.loads(stored)["decoding"] == detector.encoder.decoding == "exact"

    def scored(out, decoding):
        result = project.job(score, detector, {"new": project.b}, out=out, decoding=decoding)
        manifest = json.loads((out / "gric-ray.json").read_text())
        return manifest["encoder"]["decoding"], [note for note in result.run["notes"] if "--decoding" in note]

    assert scored(project.root / "auto", "auto") == ("exact", [])
    mode, (note,) = scored(project.root / "fast", "fast")
    assert (mode, "false-alarm rate is approximate" in note) == ("fast", True)
    mode, (note,) = scored(project.out, "fast")
    assert (mode, "choose another --out" in note) == ("exact", True)
