"""How sources are cut into shards, and what a failing store does to a listing."""

import itertools

import pytest

from gric_ray import StorageError
from gric_ray.data.sources import file_ranges
from gric_ray.data.sources.patterns import resolve
from gric_ray.io import files
from tests.support import data

PNG = data.strays(1)["000.png"]


@pytest.fixture
def small_file_ranges(monkeypatch):
    for name, value in {"MIN_SHARD_FILES": 4, "TARGET_SHARD_FILES": 16, "MAX_SHARD_FILES": 32}.items():
        monkeypatch.setattr(file_ranges, name, value)


def ids(found):
    return sorted(id_ for index in found.unsaved.values() for id_ in index.items["id"].to_pylist())


@pytest.mark.usefixtures("small_file_ranges")
def test_a_flat_folder_is_split_and_a_new_file_changes_only_its_neighbourhood(tmp_path):
    names = [f"{n:04}.png" for n in range(0, 800, 2)]
    before = data.discover(data.write_folder(tmp_path, dict.fromkeys(names, PNG)))
    after = data.discover(data.write_folder(tmp_path, {"0401.png": PNG}))
    assert ids(before) == names
    assert len(before.shards) > 400 / 32
    assert len(set(after.shards) - set(before.shards)) in (1, 2, 3)


@pytest.mark.usefixtures("small_file_ranges")
def test_a_flat_prefix_is_split_into_ranges_that_miss_no_key(s3):
    names = sorted([f"{n:04}.png" for n in range(0, 2000, 7)] + ["01.png", "1.png", "a/é.png", "Z z.png", "~.png"])
    s3.fs.pipe({f"bucket/flat/{name}": PNG for name in names} | {"bucket/flat2/other.png": PNG})
    assert ids(data.discover("s3://bucket/flat")) == names
    (whole,) = file_ranges.file_ranges(resolve("s3://bucket/flat"))
    assert len(whole.open()[1]) > 1


@pytest.mark.parametrize("fault", ["403", "500", "SlowDown"])
def test_a_glob_on_a_failing_store_is_whole_or_fails_by_name(s3, monkeypatch, fault):
    names = [f"day{day}/{n}.png" for day in range(3) for n in range(2)]
    s3.fs.pipe({f"bucket/glob/{name}": PNG for name in names})
    source, turn = "s3://bucket/glob/day{0..2}*/*.png", itertools.count()

    with s3.relay.spoiling(lambda request: fault if b"prefix=glob%2Fday1&" in request and next(turn) < 2 else None):
        assert ids(data.discover(source)) == names
    assert next(turn) > 2

    monkeypatch.setattr(files, "RETRY_SECONDS", 0.5)
    with (
        s3.relay.spoiling(lambda request: fault if b"prefix=glob%2Fday1&" in request else None),
        pytest.raises((StorageError, PermissionError), match="s3://bucket/glob/day1"),
    ):
        data.discover(source)
