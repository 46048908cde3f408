"""A service's journal, and the sets that are made of it. No service runs here."""

import io
import itertools
import shutil
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa
import pytest
from PIL import Image

import gric_ray
from gric_ray import InputError
from gric_ray.cli import main
from gric_ray.data.decoding.thumbnails import thumbnail
from gric_ray.data.embeddings import stored
from gric_ray.engine.cluster import tasks
from gric_ray.io import tables
from gric_ray.jobs.traffic import publish
from gric_ray.models.embedding import decode_in_memory
from gric_ray.results.embeddings import trusted_set
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import FolderLayout
from gric_ray.results.lease import leased
from gric_ray.results.traffic.journal import Entry, Journal, waiting_files
from tests.support import data, folders

pytestmark = pytest.mark.usefixtures("in_process")

NORMAL, STRAYS = data.colours(10, 100), data.strays(12)
MONDAY, TUESDAY = "live-2026-03-02", "live-2026-03-03"
_ids = itertools.count()


@pytest.fixture(scope="module")
def scorers(reference):
    """Two fits of one model."""
    other = replace(reference.detector, fit_count=reference.detector.fit_count + 1)
    return [gric_ray.Scorer.load(detector) for detector in (reference.detector, other)]


def answer(out, scorer, files, day=2, times=1, origin=None):
    """Write to the journal as a service does. Returns the rows, by id."""
    pipeline = scorer._pipeline
    table, vectors = pipeline.score([decode_in_memory(pipeline.decoder, contents) for contents in files.values()])
    time = datetime(2026, 3, day, 23, 59, tzinfo=UTC)
    entries = [
        Entry(f"{next(_ids):06}", time, name, thumbnail(contents, 256, None) if row["is_ood"] else None, row, vector)
        for (name, contents), row, vector in zip(files.items(), table.to_pylist(), vectors, strict=True)
    ]
    for _ in range(times):
        journal = Journal.create(FolderLayout(str(out)), scorer.detector, origin)
        journal.write(entries, pipeline.schema, pipeline.spec)
    return {entry.id: entry.answer | {"name": entry.name} for entry in entries}


def assert_logged_once(out, answers):
    folder = ResultFolder.finished(out)
    results = [(one, result) for one in (folder, *folder.history()) for result in one.result_sets]
    scores = pa.concat_tables(table for _, result in results for table in result.tables())
    errors = [id_ for table in tables.read_parts(f"{out}/errors/set={MONDAY}") for id_ in table["id"].to_pylist()]
    assert sorted(errors) == [id_ for id_, row in answers.items() if row["error"]]
    assert sorted((row["id"], row["ood_score"], row["is_ood"]) for row in scores.to_pylist()) == [
        (id_, row["ood_score"], row["is_ood"]) for id_, row in answers.items() if not row["error"]
    ]
    assert sum(day.scored for day in folder.manifest.daily_verdicts) == len(scores)
    assert waiting_files(folder.layout) == {}


def test_each_day_becomes_a_set_with_the_verdict_that_a_job_gives(scorers, reference, tmp_path):
    out = tmp_path / "live"
    answers = answer(out, scorers[0], NORMAL | {"bad.png": b"?"}) | answer(out, scorers[0], STRAYS, day=3, times=2)
    gric_ray.history(out)
    answers |= answer(out, scorers[0], NORMAL, day=3)
    days = gric_ray.history(out).to_pylist()
    assert_logged_once(out, answers)

    sets = {MONDAY: NORMAL, TUESDAY: NORMAL | STRAYS}
    sources = {name: data.write_folder(tmp_path / name, files) for name, files in sets.items()}
    job = gric_ray.score(reference.folder, sources, out=tmp_path / "job")
    same = ["set", "scored", "flagged", "abnormal", "p_value", "strays_estimate", "detector"]
    assert pa.Table.from_pylist(days).select(same) == gric_ray.history(job.folder).select(same)
    assert [(day["date"], day["abnormal"]) for day in days] == [("2026-03-02", False), ("2026-03-03", True)]
    result = gric_ray.Result(out)
    assert result.scores(TUESDAY).column_names == [*job.scores(TUESDAY).column_names, "time", "name"]
    assert [result.run["sets"][MONDAY][count] for count in ("listed", "scored", "failed")] == [31, 30, 1]
    assert result.errors(MONDAY)["reason"][0].as_py().startswith("not an image")
    assert set(gric_ray.export(out, sets=[TUESDAY], to=tmp_path / "flagged.csv")["name"].to_pylist()) >= set(STRAYS)
    with open(gric_ray.report(out)) as page:
        assert page.read().count("data:image/jpeg") >= len(STRAYS)


def test_a_review_goes_on_while_the_set_grows_and_a_fit_learns_from_it_after_a_move(
    scorers, reference, settings, tmp_path
):
    out = tmp_path / "live"
    answers = answer(out, scorers[0], NORMAL | STRAYS, origin=reference.folder)
    publish(str(out))
    reviewer = folders.Reviewer(out)
    shown = reviewer.get("images", part="scores", set=MONDAY)["images"]
    answers |= answer(out, scorers[0], STRAYS, origin=reference.folder)
    publish(str(out))
    strays = [row["id"] for row in shown if answers[row["id"]]["name"] in STRAYS]
    assert Image.open(io.BytesIO(reviewer.picture("scores", MONDAY, strays[0]))).size == (48, 40)
    assert {row["version"] for row in reviewer.get("images", part="scores")["images"]} == {shown[0]["version"]}
    assert trusted_set(ResultFolder.open(out))[0].root == reference.folder
    assert len(gric_ray.search(out, text="yellow", count=2)) == 2
    reviewer.decide("scores", MONDAY, dict.fromkeys(strays, "remove"))

    moved = out.rename(tmp_path / "moved")
    answers |= answer(moved, scorers[1], NORMAL)
    assert gric_ray.history(moved)["set"].to_pylist() == [MONDAY, f"{MONDAY}.2"]
    assert_logged_once(moved, answers)
    trusted, settings = f"{reference.folder}/embeddings/set=id", replace(settings, decisions=moved)
    run = gric_ray.run(trusted, out=tmp_path / "fit", settings=replace(settings, flag_camera_changes=True)).run
    assert "12 decisions give 12 removed and 0 kept examples." in run["notes"]
    assert run["sets"]["id"]["encoded"] == 0

    again = gric_ray.score(tmp_path / "fit", {"monday": moved / f"embeddings/set={MONDAY}"}, out=tmp_path / "again")
    assert len(again.scores("monday")) == len(NORMAL) + 2 * len(STRAYS)
    gric_ray.clean(moved)
    assert len(gric_ray.history(moved)) == 2


def test_a_publication_that_is_killed_at_any_write_is_finished_by_the_next(scorers, tmp_path):
    few = dict(list(NORMAL.items())[:3]) | {"stray.png": STRAYS["000.png"], "bad.png": b"?"}
    answers = answer(start := tmp_path / "start", scorers[0], few)
    publish(str(start))
    answers |= answer(start, scorers[0], few) | answer(start, scorers[1], dict(list(few.items())[:4]))
    for writes in itertools.count():
        out = shutil.copytree(start, tmp_path / str(writes))
        with folders.killed_after(writes, out):
            publish(str(out))
        was_killed = bool(waiting_files(FolderLayout(str(out))))
        more = answer(out, scorers[1], {"late.png": STRAYS["001.png"]})
        publish(str(out))
        assert_logged_once(out, answers | more)
        if not was_killed:
            break
    assert writes > 20


def test_a_large_day_has_several_files_of_scores_and_needs_no_ray(scorers, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_PARTITION_ROWS", 50)
    monkeypatch.setattr(tasks, "MAX_DRIVER_ROWS", 0)
    monkeypatch.setattr(tasks, "as_task", None)
    answers = {}
    for _ in range(4):
        answers |= answer(tmp_path, scorers[0], NORMAL | STRAYS)
        publish(str(tmp_path))
    assert_logged_once(tmp_path, answers)
    scores = gric_ray.Result(tmp_path).scores(MONDAY)
    assert len(tables.parts(f"{tmp_path}/scores/set={MONDAY}")) == 3
    assert scores["stray_group"].is_valid() == scores["is_ood"]


def test_a_damaged_file_is_named_and_the_day_goes_on_without_it(scorers, tmp_path):
    answer(out := tmp_path / "live", scorers[0], NORMAL)
    publish(str(out))
    (damaged := next(out.glob("embeddings/*/*.parquet"))).write_bytes(b"?")
    answers = answer(out, scorers[0], STRAYS)
    with pytest.raises(gric_ray.StorageError, match=f"{damaged.name} is damaged"):
        publish(str(out))
    damaged.rename(tmp_path / "damaged")
    publish(str(out))
    assert_logged_once(out, answers)


def test_a_day_of_only_bad_images_is_recorded_and_can_still_get_good_ones(scorers, tmp_path):
    Journal.create(FolderLayout(str(tmp_path)), scorers[0].detector, None)
    with pytest.raises(InputError, match="has no set of images yet"):
        gric_ray.history(tmp_path)
    answers = answer(tmp_path, scorers[0], {"bad.png": b"?"})
    assert (len(gric_ray.history(tmp_path)), len(gric_ray.Result(tmp_path).errors(MONDAY))) == (0, 1)
    answers |= answer(tmp_path, scorers[0], STRAYS)
    assert gric_ray.history(tmp_path)["set"].to_pylist() == [MONDAY]
    assert_logged_once(tmp_path, answers)


def test_jobs_share_the_folder_but_not_the_services_sets(scorers, reference, images, tmp_path, warned):
    answers = answer(tmp_path, scorers[0], NORMAL)
    publish(str(tmp_path))
    answers |= answer(tmp_path, scorers[0], STRAYS)
    with leased(str(tmp_path), patience=1):
        assert gric_ray.history(tmp_path)["scored"].to_pylist() == [30]
    assert "latest images are left out" in warned[0]
    with pytest.raises(InputError, match="holds what a service scored"):
        gric_ray.score(reference.folder, {MONDAY: images / "new"}, out=tmp_path)
    gric_ray.score(reference.folder, {"batch": images / "new"}, out=tmp_path)
    assert gric_ray.history(tmp_path)["scored"].to_pylist() == [24, 42]
    with pytest.raises(InputError, match="keeps no files"):
        gric_ray.export(tmp_path, sets=[MONDAY], copy_to=tmp_path.parent / "copy")


def exported_by_the_command(out):
    main(["export", str(out), "--to", f"{out}.csv"])


@pytest.mark.parametrize(
    "read",
    [
        gric_ray.export,
        gric_ray.export_pieces,
        exported_by_the_command,
        partial(gric_ray.search, text="yellow"),
        partial(gric_ray.select, count=2),
        gric_ray.split,
        gric_ray.report,
    ],
)
def test_each_command_takes_in_what_a_killed_service_left(scorers, tmp_path, read):
    answers = answer(tmp_path / "live", scorers[0], NORMAL | STRAYS)
    read(tmp_path / "live")
    assert_logged_once(tmp_path / "live", answers)


def test_a_job_takes_in_what_a_killed_service_left_in_its_source_and_its_folder(scorers, images, tmp_path):
    answer(live := tmp_path / "live", scorers[0], NORMAL)
    sets = {"monday": live / f"embeddings/set={MONDAY}"}
    assert len(gric_ray.score(scorers[0].detector, sets, out=tmp_path / "again").scores("monday")) == len(NORMAL)

    answer(live, scorers[0], STRAYS)
    gric_ray.score(scorers[1].detector, {"batch": images / "new"}, out=live)
    days = {day["set"]: day["scored"] for day in gric_ray.history(live).to_pylist()}
    assert days == {MONDAY: len(NORMAL | STRAYS), "batch": 24}
    assert len(gric_ray.Result(live).scores("batch")) == 24


def test_a_fit_in_the_folder_is_never_replaced(scorers, reference, tmp_path):
    out = shutil.copytree(reference.folder, tmp_path / "fit")
    answer(out, scorers[1], STRAYS)
    with pytest.raises(InputError, match="a detector was fitted in"):
        publish(str(out))
    assert gric_ray.Result(out).run == reference.run
