"""Folders of gric-ray 0.1 recorded no versions, sources or fingerprints. They open whole, with their images."""

import json

import pyarrow.parquet as pq
import pytest

import gric_ray
from gric_ray import audit, fit, score
from tests.support import data
from tests.support.folders import Reviewer, contents, kept

RELEASED = data.ROOT / "tests/formats/2"


def as_released(folder):
    """Take out of a folder every key, and every column of decisions, that the released one in tests/formats lacks."""

    def stripped(state, old):
        state = {key: value for key, value in state.items() if key in old}
        for part in state.keys() & {"sets", "audits"}:
            state[part] = {name: stripped(record, old[part]["new"]) for name, record in state[part].items()}
        return state | {key: stripped(state[key], old[key]) for key in ("encoder", "run") if state.get(key)}

    for name in ("gric-ray.json", "run.json"):
        (folder / name).write_text(
            json.dumps(stripped(*(json.loads((f / name).read_text()) for f in (folder, RELEASED))))
        )
    columns = pq.read_table(RELEASED / "decisions").column_names
    for path in (folder / "decisions").iterdir():
        pq.write_table(pq.read_table(path, columns=columns), path)


@pytest.mark.parametrize("is_moved", [False, True])
def test_an_old_folder_keeps_its_decisions_and_pictures_and_encodes_nothing_again(project, tmp_path, is_moved):
    project.job(audit, project.a)
    project.job(fit, project.out)
    project.job(score, project.out, {"day": project.b}, date="2026-03-02")
    Reviewer(project.out).decide("audit", "data", {"red/001.png": "remove", "red/twin.png": "keep"})
    Reviewer(project.out).decide("scores", "day", {"red/002.png": "remove"})
    expected = {name: kept(project.out, name) for name in ("data", "id", "day")}
    as_released(project.out)
    root = project.root.rename(tmp_path / "renamed") if is_moved else project.root
    out = root / "out"

    def assert_whole():
        assert {name: kept(out, name) for name in expected} == expected
        for part, name in (("audit", "data"), ("scores", "id"), ("scores", "day")):
            assert Reviewer(out).picture(part, name, "red/003.png")

    before = contents(out)
    assert_whole()
    assert contents(out) == before
    result = project.job(score, out, {"day": root / "b"}, out=out, date="2026-03-02")
    assert result.run["sets"]["day"]["encoded"] == 0
    assert gric_ray.history(out)["date"].to_pylist() == ["2026-03-02"]
    assert_whole()
