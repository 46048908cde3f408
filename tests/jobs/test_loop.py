"""Acting on decisions, learning from them, users' own columns, and watching day by day."""

import csv
import shutil
from dataclasses import replace
from datetime import date

import numpy as np
import pyarrow.parquet as pq
import pytest

import gric_ray
from gric_ray import InputError, Settings
from gric_ray.cli import main
from gric_ray.data.embeddings.columns import embedding_array
from gric_ray.data.rows import Batch
from tests.support import data

pytestmark = pytest.mark.usefixtures("in_process")


def ids(table):
    return table["id"].to_pylist()


@pytest.fixture(scope="module")
def stream(local_ray, tmp_path_factory):
    """Trusted embeddings, and a set whose ids are numbers: 200 normal, then 30 each of two kinds of stray."""
    root = tmp_path_factory.mktemp("stream")
    kinds = [data.blobs(30, 5, d=32, classes=1, world=world) for world in (1, 2)]
    new = Batch.concatenate([data.blobs(200, 1, d=32), *kinds])
    data.write_embeddings(root / "id.parquet", data.blobs(400, d=32))
    data.write_embeddings(root / "new.parquet", Batch.of(new.features, new.labels, [f"{n:04}" for n in range(260)]))
    gric_ray.run(root / "id.parquet", score={"new": root / "new.parquet"}, out=root / "out")
    return root


SHEETS = {
    "plain": b"id,decision\n0200,keep\n0001,remove\n0002,\nnobody,keep\n",
    "spreadsheet": b"Mine\n\nSet;ID;Decision;Why\r\nNEW;200;Keep ;caf\xe9\r\n;;;\r\nnew;1;REMOVE;\r\nnew;nobody;keep;",
    "unicode text": "id\tdecision\n0200\tremove\n0200\tkeep\n0001\tremove\nnobody\tkeep\n".encode("utf-16"),
}


@pytest.mark.parametrize("sheet", SHEETS)
def test_a_table_of_decisions_overrules_flags_and_unknown_ids_are_named(stream, tmp_path, capsys, sheet):
    (tmp_path / "d.csv").write_bytes(SHEETS[sheet])
    assert main(["export", str(stream / "out"), "--decisions", str(tmp_path / "d.csv")]) == 0
    listed, said = capsys.readouterr()
    assert set(listed.split()) == set(ids(gric_ray.export(stream / "out"))) - {"0200"} | {"0001"}
    assert "match no image: 'nobody" in said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,decision\n0001,maybe\n", "the decision on '0001' is 'maybe'"),
        ("id,decision\n0001,relabel\n", "has no label"),
        ("id,verdict\n0001,keep\n", "needs the columns id and decision"),
        ("id,decision\nx,keep\n", "no id in .* matches an image: 'x'"),
        ("id,decision\n0001,\n", "holds no decisions"),
    ],
)
def test_a_bad_table_of_decisions_is_refused(stream, tmp_path, text, message):
    (tmp_path / "d.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        gric_ray.export(stream / "out", decisions=tmp_path / "d.csv")


def test_decisions_teach_and_stay_out_of_calibration(stream, tmp_path):
    said = [(f"{n:04}", "keep") for n in range(200, 210)] + [(f"{n:04}", "remove") for n in range(230, 240)]
    with open(tmp_path / "d.csv", "w") as file:
        csv.writer(file).writerows([("id", "decision"), *said, ("0-0", "remove"), ("0-1", "keep")])
    out, settings = shutil.copytree(stream / "out", tmp_path / "out"), Settings(decisions=tmp_path / "d.csv")
    result = gric_ray.run(stream / "id.parquet", score={"new": stream / "new.parquet"}, out=out, settings=settings)
    before, after = (r.scores("new").sort_by("id") for r in (gric_ray.Result(stream / "out"), result))
    change = np.log(after["ood_score"].to_numpy() / before["ood_score"].to_numpy())
    assert change[210:230].max() < -0.5 < 0.5 < change[240:].min()
    assert np.mean(after["is_ood"][:200]) < 0.1
    assert (result.detector.fit_count, len(result.detector.calibration["fused"])) == (399, 398)
    again = gric_ray.fit(stream / "id.parquet", out=out, settings=settings)  # finds the set among the folder's
    np.testing.assert_allclose(again.calibration["fused"], result.detector.calibration["fused"])


def test_copy_to_writes_class_folders_and_leaves_the_originals(audited, tmp_path):
    source = tmp_path / "d.csv"
    source.write_text(
        "id,decision,label\ngreen/misfiled.png,relabel,Blue\nred/003.png,relabel,../up\nred/004.png,remove,\n"
    )
    train = audited.run["audits"]["train"]["source"]
    before = {path: path.read_bytes() for path in tmp_path.joinpath(train).rglob("*.*")}
    kept = gric_ray.export(audited.folder, sets=["train"], decisions=source, copy_to=tmp_path / "clean")
    copies = {
        str(path.relative_to(tmp_path / "clean")): path.read_bytes()
        for path in (tmp_path / "clean").rglob("*.*")
        if path.is_file()
    }
    assert len(copies) == len(kept)
    assert ("red/000.png" in copies, "red/004.png" in copies, "red/twin.png" in copies) == (True, False, False)
    (moved,) = [name for name in copies if "misfiled" in name]
    assert (moved.partition("/")[0], copies[moved]) == ("blue", before[tmp_path / train / "green/misfiled.png"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean", "d.csv"]
    assert {path: path.read_bytes() for path in tmp_path.joinpath(train).rglob("*.*")} == before
    for target, message in {tmp_path / "clean": "not empty", f"{train}/clean": "lies inside"}.items():
        with pytest.raises(InputError, match=message):
            gric_ray.export(audited.folder, copy_to=target)


def test_users_columns_reach_scores_and_exports_from_every_kind_of_table(reference, images, tmp_path):
    contents = data.strays(24)
    columns = {"id": list(contents), "Camera": [f"=cam{n % 3}" for n in range(24)]}
    vectors = data.by_id(pq.read_table(f"{reference.folder}/embeddings/set=new"), "embedding")
    (tmp_path / "list.csv").write_text(
        "path;Camera\n" + "".join(f"{a};{b}\n" for a, b in zip(*columns.values(), strict=True))
    )
    stored = columns | {"path": list(contents), "embedding": embedding_array(np.array([vectors[n] for n in contents]))}
    sets = {
        "listed": tmp_path / "list.csv",
        "table": data.write_parquet(
            tmp_path / "i.parquet", columns | {"image": list(contents.values())}, row_group_size=7
        ),
        "vectors": data.write_parquet(tmp_path / "e.parquet", stored),
        "folder": images / "new",
    }
    settings, out = Settings(keep_columns="camera", list_root=images / "new"), tmp_path / "out"
    result = gric_ray.score(reference.folder, sets, out=out, settings=settings)
    for name in ("listed", "table", "vectors"):
        assert data.by_id(result.scores(name), "camera") == dict(zip(*columns.values(), strict=True))
        assert result.scores(name)["stray_group"].null_count == 0
    listed = gric_ray.export(out, to=tmp_path / "out.csv")
    assert listed["camera"].null_count == 24
    assert ",'=cam1" in (tmp_path / "out.csv").read_text()
    gric_ray.export(out, sets=["vectors", "table"], false_alarm_rate=0.001, copy_to=tmp_path / "clean")
    assert sorted(path.read_bytes() for path in (tmp_path / "clean").glob("*/*.png")) == sorted(
        [*contents.values()] * 2
    )
    for column, message in {"lens": "no source has", "p_value": "writes a column of that name"}.items():
        with pytest.raises(InputError, match=message):
            gric_ray.score(reference.folder, sets, out=out, settings=replace(settings, keep_columns=column))


def test_a_stream_is_watched_day_by_day(stream, tmp_path, capsys):
    out = tmp_path / "daily"

    def day(number, world=None, name=None):
        strays = [data.blobs(25, 50 + number, d=32, classes=1, world=world)] if world else []
        path = data.write_embeddings(
            tmp_path / f"{number}.parquet", Batch.concatenate([data.blobs(150, 10 + number, d=32), *strays])
        )
        flags = ["--out", str(out), "--date", f"{number} March 2026", "--fail-if-abnormal"]
        return main(["score", str(stream / "out"), f"{name or f'day{number}'}={path}", *flags])

    assert [day(1), day(2, 1, "today"), day(3, 1, "today")] == [0, 3, 3]
    for earlier in (*(out / "scores").rglob("*.parquet"), tmp_path / "1.parquet", tmp_path / "3.parquet"):
        earlier.write_bytes(b"a later day reads nothing of this")
    assert day(4, 2) == 3
    groups = gric_ray.Result(out).run["sets"]["day4"]["groups"]
    assert sum(group["flagged"] for group in groups if group["is_new"]) == 25
    assert f"New: {groups[0]['flagged']} like group 1" in capsys.readouterr().out.rpartition("day4:")[2]
    gric_ray.clean(out)
    rows = gric_ray.history(out, to=tmp_path / "history.csv").to_pylist()
    assert [(row["set"], row["date"], row["abnormal"], bool(row["new_kinds"])) for row in rows] == [
        ("day1", "2026-03-01", False, False),
        ("today", "2026-03-02", True, True),
        ("today", "2026-03-03", True, False),
        ("day4", "2026-03-04", True, True),
    ]
    assert len((tmp_path / "history.csv").read_text().splitlines()) == 5
    page = (out / "report.html").read_text()
    assert ("Day by day" in page, "not seen on earlier days" in page) == (True, True)


@pytest.mark.parametrize(
    "day", ["2026-03-31", "2026/3/31", "20260331", "31.03.2026", "3/31/2026", "March 31, 2026", date(2026, 3, 31)]
)
def test_a_day_may_be_spelled_in_many_ways(day):
    assert Settings(date=day).date == "2026-03-31"


@pytest.mark.parametrize("day", ["03/04/2026", "March 31", "2026-03", "yesterday", "2026-02-30"])
def test_a_day_that_needs_a_guess_is_refused(day):
    with pytest.raises(InputError, match="--date"):
        Settings(date=day)
