"""`gric-ray select`, on audits that are written directly."""

from collections import Counter

import numpy as np
import pytest

import gric_ray
from gric_ray import InputError
from gric_ray.auditing import coverage
from gric_ray.cli import main
from gric_ray.data.rows import l2_normalise
from gric_ray.jobs import select
from tests.support import data
from tests.support.audits import decide, write_audit
from tests.support.folders import read_csv


def cluster(name, count, first=0, **columns):
    """Rows around a centre that depends on the one letter `name`. Their ids start with it."""
    centre, noise = np.random.default_rng(ord(name)).normal(size=32), np.random.default_rng([ord(name), first])
    numbers = range(first, first + count)
    return [{"id": f"{name}{n}", "embedding": centre + noise.normal(0, 0.3, 32)} | columns for n in numbers]


def picked(out, count, **options):
    return gric_ray.select(out, count=count, **options)["id"].to_pylist()


def test_the_first_picks_cover_every_cluster_from_the_largest_down(tmp_path):
    out = write_audit(tmp_path, {"x": cluster("a", 20) + cluster("b", 80), "y": cluster("c", 40) + cluster("d", 8)})
    assert [id_[0] for id_ in picked(out, 4)] == list("bcad")
    assert picked(out, 10)[:4] == picked(out, 4)
    assert {id_[0] for id_ in picked(out, 4, sets=["y"])} == set("cd")


def test_picks_go_where_labelled_images_are_few(tmp_path):
    rows = cluster("a", 60) + cluster("b", 60) + cluster("c", 10)
    out = write_audit(tmp_path, {"x": rows, "done": cluster("a", 10, 60, label="a")})
    decide(out, "x", {f"b{n}": "b" for n in range(10)})
    assert picked(out, 1)[0][0] == picked(out, 1, sets=["x"])[0][0] == "c"
    assert gric_ray.select(out, count=500)["label"].to_pylist() == [None] * 120


@pytest.mark.parametrize("column", ["scene_group", "duplicate_group"])
def test_no_scene_is_repeated_and_nothing_flagged_or_removed_is_picked(tmp_path, warned, column):
    sets = {name: cluster("a", 60, 100 * n, **{column: "one"}) for n, name in enumerate("xy")}
    sets["x"] += cluster("b", 3) + cluster("c", 3, is_clean=False)
    out = write_audit(tmp_path, sets, has_scenes=column == "scene_group")
    decide(out, "x", {"b0": "remove", "c0": "keep"})
    first, *others = sorted(picked(out, 10))
    assert (first[0], others) == ("a", ["b1", "b2", "c0"])
    assert "only 4 scenes" in warned[-1]
    assert any("duplicate_group is used" in note for note in warned) == (column == "duplicate_group")


def test_another_shot_of_a_labelled_scene_is_a_last_resort(tmp_path):
    scene = cluster("a", 1, scene_group="s") + cluster("b", 1, scene_group="s", label="b")
    out = write_audit(tmp_path, {"x": scene + cluster("b", 2, 1)})
    assert (sorted(picked(out, 2)), len(picked(out, 3))) == (["b1", "b2"], 3)


def test_a_collection_with_all_its_labels_is_covered_as_if_it_had_none(tmp_path, capsys):
    out = write_audit(tmp_path, {"x": cluster("a", 30, label="a") + cluster("b", 20, label="b")})
    assert main(["select", str(out), "--count", "2", "--to", str(tmp_path / "next.csv")]) == 0
    assert "Every kept image has a label" in capsys.readouterr().err
    rows = read_csv(tmp_path / "next.csv")
    assert (list(rows[0]), [row["label"] for row in rows]) == (["set", "id", "path", "label"], ["a", "b"])
    assert main(["select", str(out), "--count", "2"]) == 0
    assert capsys.readouterr().out.split() == [row["path"] for row in rows]


def test_a_large_collection_is_sampled_projected_and_searched_in_cells(tmp_path, monkeypatch):
    for module, name, value in (
        (select, "CELL_ROWS", 30),
        (select, "SKETCH_DIMENSIONS", 16),
        (select, "_MAX_WHOLE_VALUES", 0),
        (coverage, "CELL_ROWS", 30),
    ):
        monkeypatch.setattr(module, name, value)
    out = write_audit(tmp_path, {"x": [row for name in "abcd" for row in cluster(name, 100)]})
    ids = picked(out, 20)
    assert len(set(ids)) == 20
    assert min(Counter(id_[0] for id_ in ids)[name] for name in "abcd") >= 2
    assert ids == picked(out, 20) != picked(out, 20, seed=1)


def test_odd_collections_and_bad_options(tmp_path):
    sets = {"same": [{"id": str(n)} for n in range(3)], "none": cluster("a", 2, is_clean=False)}
    out = write_audit(tmp_path, sets)
    assert (sorted(picked(out, 3, sets="same")), picked(out, 3, sets="none")) == (["0", "1", "2"], [])
    for options, message in (
        ({"count": 0}, "from 1"),
        ({"count": 1}, "different models"),
        ({"count": 1, "to": out / "run.json"}, "a part of the results"),
    ):
        with pytest.raises(InputError, match=message):
            gric_ray.select(out, **options)


@data.needs_shared
def test_three_picks_a_class_beat_random_ones_by_seven_points():
    from benchmarks.curation import HEADLINE, accuracies
    from benchmarks.suites import read

    gains, random = [], np.random.default_rng(0)
    for name in HEADLINE:
        pool, test = (read(data.SHARED / f"data/embeddings/{name}/{part}.parquet") for part in ("fit", "id_test"))
        count, points = 3 * len(set(pool.labels)), l2_normalise(pool.features).astype(np.float32)
        chance = [accuracies(pool, test, random.permutation(len(pool))[:count]) for _ in range(10)]
        gains.append(accuracies(pool, test, coverage.covering_order(points, points[:0], count)) - np.mean(chance, 0))
    assert np.mean(gains, axis=0).min() >= 7
