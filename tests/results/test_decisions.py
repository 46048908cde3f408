"""An image has one decision, in every view and for every command, and no other image gets it."""

import shutil

import pytest

import gric_ray
from gric_ray import InputError, audit, fit, run, score
from gric_ray.cli import main
from tests.support import data, folders
from tests.support.folders import Reviewer, ids, kept


@pytest.mark.parametrize("columns", [None, ["set", "id"], ["id"]], ids=["as exported", "no path", "only ids"])
@pytest.mark.parametrize("out", ["out", "elsewhere"])
def test_a_fit_takes_back_the_flagged_images_that_a_table_keeps(project, out, columns):
    everything = ids(project.job(audit, project.a).findings())
    assert "red/twin.png" in ids(gric_ray.export(project.out, to=project.root / "flagged.csv"))
    rows = [{key: row[key] for key in columns or row} for row in folders.read_csv(project.root / "flagged.csv")]
    table = folders.write_csv(project.root / "d.csv", [row | {"decision": "keep"} for row in rows])
    for _ in range(2):
        result = project.job(run, project.out, out=project.root / out, decisions=table)
        assert ids(result.scores("id")) == everything
        assert not any("match no image" in note for note in result.run["notes"])
    assert len(list((project.root / out / "decisions").iterdir())) == 1
    assert set(Reviewer(project.root / out).decided("scores", "id").values()) == {"keep"}
    assert not (project.root / out / "history").exists()


def test_an_audit_obeys_decisions_on_duplicates(project):
    def findings(id_, decision, out):
        table = folders.write_csv(project.root / "d.csv", [{"id": id_, "decision": decision}])
        found = project.job(audit, project.a, out=project.root / out, decisions=table).findings().to_pylist()
        pair = {row["id"]: (row["is_clean"], row["is_duplicate"]) for row in found if row["duplicate_group"]}
        assert kept(project.root / out) & pair.keys() == {id_ for id_, (is_clean, _) in pair.items() if is_clean}
        return pair

    assert findings("red/twin.png", "keep", "one") == {"red/000.png": (True, False), "red/twin.png": (True, False)}
    assert findings("red/000.png", "remove", "two") == {"red/000.png": (False, True), "red/twin.png": (True, False)}


@pytest.mark.parametrize("label", ["+ve", "-ve", "=new", "'tis"])
def test_a_label_comes_back_from_a_spreadsheet_as_it_was(project, label):
    (project.a / "blue").rename(project.a / label)
    project.job(audit, project.a)
    gric_ray.export(project.out, kept=True, to=project.root / "kept.csv")
    rows = folders.read_csv(project.root / "kept.csv")
    own = next(row for row in rows if label in row["id"])
    other = next(row for row in rows if row["id"].startswith("red/"))
    said = [own | {"decision": "remove"}, other | {"decision": "relabel", "label": own["label"]}]
    labels = data.by_id(
        gric_ray.export(project.out, kept=True, decisions=folders.write_csv(project.root / "d.csv", said)), "label"
    )
    assert (labels[other["id"]], len(labels)) == (label, len(rows) - 1)


@pytest.fixture
def days(project):
    """Three days under one set name and in one folder, whose files replace the last day's. Each has a removed image."""
    detector, incoming, out = project.job(fit, project.a), project.root / "incoming", project.root / "days"
    for day in (1, 2, 3):
        data.write_folder(incoming, {f"{n}.png": data.encoded(data.scene([day, n], (230, 230, 30))) for n in range(6)})
        result = project.job(score, detector, {"new": incoming}, out=out, date=f"2026-03-0{day}")
        assert not any("gone or changed" in note for note in result.run["notes"])
        gric_ray.export(out, to=project.root / f"{day}.csv")
        assert Reviewer(out).decided("scores", "new") == {}
        Reviewer(out).decide("scores", "new", {f"{day}.png": "remove"})
    return out


def test_a_fit_learns_from_every_day_and_an_archived_day_keeps_its_pictures(project, days):
    notes = project.job(run, project.a, decisions=days).run["notes"]
    assert "3 decisions give 3 removed and 0 kept examples." in notes
    entries = {gric_ray.Result(entry).run["sets"]["new"]["date"]: entry for entry in days.glob("history/*")}
    monday, latest = Reviewer(entries["2026-03-01"]), Reviewer(days)
    assert monday.decided("scores", "new") == {"1.png": "remove"}
    assert monday.picture("scores", "new", "0.png") not in (None, latest.picture("scores", "new", "0.png"))
    gric_ray.report(entries["2026-03-01"])
    assert 'alt="0.png"' in (entries["2026-03-01"] / "report.html").read_text()

    gric_ray.clean(days)
    notes = project.job(run, project.a, decisions=days).run["notes"]
    assert any(note.startswith("Not learning from 2 decisions") for note in notes)


@pytest.mark.parametrize("date", ["2026-03-01", "3/1/2026", "01.03.2026"])
def test_mondays_table_does_not_reach_wednesdays_files(project, days, date):
    rows = [row | {"decision": "keep", "set_date": date} for row in folders.read_csv(project.root / "1.csv")]
    table = folders.write_csv(project.root / "d.csv", rows)
    assert len(gric_ray.export(days, decisions=table)) == 6
    monday = min(days.glob("history/*"), key=lambda entry: gric_ray.Result(entry).run["sets"]["new"]["date"])
    assert len(gric_ray.export(monday, decisions=table)) == 0


def test_a_decision_holds_in_every_view_of_its_file(project):
    project.job(audit, project.a)
    Reviewer(project.out).decide("audit", "data", {f"red/00{n}.png": "keep" for n in range(1, 5)})
    project.job(run, project.out, sets={"score": {"data": project.a, "reds": project.a / "red"}}, false_alarm_rate=0.01)
    reviewer = Reviewer(project.out)
    reviewer.decide("audit", "data", {"red/001.png": "remove", "red/002.png": "remove"})
    reviewer.decide("scores", "id", {"red/003.png": "remove", "red/002.png": "keep"})
    reviewer.decide("scores", "reds", {"004.png": "remove"})
    removed = {"red/001.png", "red/003.png", "red/004.png"}
    assert ids(gric_ray.export(project.out, sets=["data"])) == ids(gric_ray.export(project.out, sets=["id"])) == removed
    assert ids(gric_ray.export(project.out, sets=["reds"])) == {id_.removeprefix("red/") for id_ in removed}
    assert not kept(project.out, kinds=["duplicate"]) & removed
    assert reviewer.decided("audit", "data") == dict.fromkeys(removed, "remove") | {"red/002.png": "keep"}
    assert not ids(project.job(run, project.out).scores("id")) & removed


def test_a_decision_does_not_pass_to_the_file_that_takes_its_name(project, warned):
    project.job(audit, project.a)
    Reviewer(project.out).decide("audit", "data", {"red/001.png": "remove"})
    shutil.copy(project.b / "red/001.png", project.a / "red/001.png")
    project.job(audit, project.a)
    assert Reviewer(project.out).decided("audit", "data") == {}
    assert "decision" not in gric_ray.export(project.out).column_names
    assert any(message.startswith("Not using 1 decision on the set data") for message in warned)


def test_a_fit_is_out_of_date_once_more_of_its_images_are_decided(project, warned):
    project.job(audit, project.a)
    project.job(fit, project.out)
    Reviewer(project.out).decide("audit", "data", {"red/001.png": "remove"})
    gric_ray.export(project.out, sets=["id"])
    assert any("scores of the set id are out of date: decisions" in message for message in warned)
    assert not any("out of date" in note for note in project.job(run, project.out).run["notes"])


@pytest.mark.parametrize("damage", [b"", b"PAR1 not really"])
def test_a_damaged_file_of_decisions_is_named_in_one_line(project, capsys, damage):
    project.job(audit, project.a)
    Reviewer(project.out).decide("audit", "data", {"red/001.png": "remove"})
    (file,) = (project.out / "decisions").iterdir()
    file.write_bytes(damage)
    capsys.readouterr()
    for command in (["export"], ["review"], ["fit", "--out", str(project.out), "--id"]):
        assert main([*command, str(project.out)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert f"{file} is damaged" in line
    assert project.job(audit, project.a).run["audits"]["data"]["audited"] == 37  # which needs no decisions


def test_score_says_that_it_does_not_use_decisions_and_does_not_record_them(project):
    table = folders.write_csv(project.root / "d.csv", [{"id": "red/001.png", "decision": "remove"}])
    result = project.job(score, project.job(fit, project.a), {"new": project.b}, decisions=table)
    assert result.run["settings"]["decisions"] is None
    assert any(note.startswith("Decisions are not used when scoring") for note in result.run["notes"])


def test_an_id_that_two_sets_have_needs_its_set(project):
    project.job(audit, {"a": project.a, "b": project.b})
    table = folders.write_csv(project.root / "d.csv", [{"id": "red/001.png", "decision": "remove"}])
    with pytest.raises(InputError, match=r"could be red/001\.png in a or red/001\.png in b"):
        gric_ray.export(project.out, decisions=table)


def test_a_file_that_stays_for_two_days_is_decided_on_for_each(project):
    project.job(fit, project.a)
    project.job(score, project.out, {"new": project.b}, date="2026-03-01")
    Reviewer(project.out).decide("scores", "new", {"red/001.png": "remove"})
    project.job(score, project.out, {"new": project.b}, date="2026-03-02")
    (monday,) = project.out.glob("history/*")
    assert Reviewer(monday).decided("scores", "new") == {"red/001.png": "remove"}
    assert Reviewer(project.out).decided("scores", "new") == {}
