"""`gric-ray split`. Most audits here are written directly, with the scenes and flags that a test needs."""

import os
import shutil
from collections import Counter, defaultdict

import numpy as np
import pytest

import gric_ray
from gric_ray import InputError
from gric_ray.auditing.findings import KINDS
from gric_ray.cli import main
from gric_ray.results.splitting import plan
from tests.support import data
from tests.support.audits import decide, write_audit
from tests.support.folders import contents, ids, kept, killed_after, read_csv

RATIOS = {"train": 0.7, "val": 0.15, "test": 0.15}


def images(count, first=0, labels="ab"):
    return [{"id": f"{n:03}", "label": labels[n % len(labels)]} for n in range(first, first + count)]


def splits(out, **options):
    return {(row["set"], row["id"]): row["split"] for row in gric_ray.split(out, **options).to_pylist()}


def random_collection(random, count):
    """Rows of two sets. Scenes and patients cross the sets and one another, and a tenth of the rows are flagged."""
    rows = []
    for row in images(count):
        row |= {"set": str(random.choice(["x", "y"])), "label": str(random.choice(list("aaabbc")))}
        row |= {"scene_group": f"s{random.integers(count // 6)}"} if random.random() < 0.25 else {}
        row |= {"patient": f"p{random.integers(count // 5)}"} if random.random() < 0.4 else {}
        rows.append(row | {"is_clean": bool(random.random() > 0.1)})
    return rows


def units_of(rows):
    """Return the keys of the images that a chain of scenes and patients links, as a list of sets."""
    units = []
    for row in rows:
        own = {(row["set"], row["id"]), *filter(None, (row.get("scene_group"), row.get("patient")))}
        units = [unit for unit in units if not unit & own] + [own.union(*(unit for unit in units if unit & own))]
    return [{key for key in unit if isinstance(key, tuple)} for unit in units]


@pytest.mark.parametrize("seed", range(4))
def test_a_growing_collection_keeps_groups_whole_classes_even_and_earlier_images_in_place(tmp_path, warned, seed):
    rows, before = random_collection(np.random.default_rng(seed), 400), {}
    options = {"group_by": "patient", "seed": seed} | ({"folds": 4} if seed % 2 else {"ratios": RATIOS})
    shares = options.get("ratios") or {f"fold{n}": 0.25 for n in (1, 2, 3, 4)}
    for some in (rows[:300], rows):
        out = write_audit(tmp_path, {name: [row for row in some if row["set"] == name] for name in "xy"})
        table = gric_ray.split(out, **options).to_pylist()
        now = {(row["set"], row["id"]): row["split"] for row in table}
        assert list(now) == sorted((row["set"], row["id"]) for row in some if row["is_clean"])
        for unit in units_of(some):
            assert len({now[key] for key in unit & now.keys()}) <= 1
        moved = {key: old for key, old in before.items() if now[key] != old}
        assert moved == {(row["set"], row["id"]): row["moved_from"] for row in table if row.get("moved_from")}
        assert bool(moved) <= any("moved to another split" in note for note in warned)
        earlier_units = units_of(rows[:300])
        for unit in (unit for unit in units_of(some) if unit & moved.keys()):
            assert sum(bool(unit & earlier) for earlier in earlier_units) > 1
        for label in "abc":
            counts = Counter(row["split"] for row in table if row["label"] == label)
            is_even = all(abs(counts[name] / counts.total() - share) <= 0.03 for name, share in shares.items())
            assert is_even or (before and any(f"{label!r} cannot be spread" in note for note in warned))
        before = now


def test_the_seed_alone_decides_a_first_split(tmp_path):
    rows = images(120)
    first, again = (write_audit(tmp_path / name, {"x": some}) for name, some in {"1": rows, "2": rows[::-1]}.items())
    assert splits(first) == splits(again) != splits(first, seed=1)


def test_a_join_moves_the_fewest_images_and_is_reported_once(tmp_path, warned):
    rows = images(60)
    before = splits(write_audit(tmp_path, {"x": rows}))
    train, test = ([row for row in rows if before["x", row["id"]] == name] for name in ("train", "test"))
    link = {"id": "new", "is_clean": False}
    for row in (train[0], *test[:2], link):
        row["scene_group"] = "joined"
    out = write_audit(tmp_path, {"x": [*rows, link]})
    assert splits(out) == before | {("x", train[0]["id"]): "test"}
    assert [note for note in warned if "1 earlier image moved" in note and f"x={train[0]['id']} (from train" in note]
    warned.clear()
    stored = contents(out)
    assert gric_ray.split(out).column_names == ["set", "id", "path", "label", "split"]
    assert (warned, contents(out)) == ([], stored)


def test_a_split_outlives_a_better_copy_an_absence_a_cleaning_and_a_move(tmp_path):
    rows = images(60)
    before = splits(write_audit(tmp_path / "a", {"x": rows}))
    held_out = [row for row in rows if before["x", row["id"]] != "train"]
    old = [row | {"is_clean": False, "scene_group": row["id"]} for row in held_out]
    new = [row | {"id": f"{row['id']} better", "scene_group": row["id"]} for row in held_out]
    after = splits(write_audit(tmp_path / "a", {"x": [*old, *new, *images(50, 100)]}))
    assert [after["x", row["id"]] for row in new] == [before["x", row["id"]] for row in old]
    gric_ray.clean(write_audit(tmp_path / "a", {"x": [*rows, *images(90, 100)]}))
    ratios = {"test": 10, "val": 10, "train": 80}  # the default, written another way
    assert before.items() <= splits((tmp_path / "a").rename(tmp_path / "b") / "out", ratios=ratios).items()


def test_decisions_count_and_other_sets_still_link(tmp_path):
    own = [row | {"scene_group": row["id"]} for row in images(20)] + [{"id": "flagged", "is_clean": False}]
    others = [row | {"scene_group": row["id"], "patient": "one"} for row in images(10)]
    out = write_audit(tmp_path, {"x": [*own[:-2], own[-2] | {"patient": "two"}, own[-1]], "y": others})
    decide(out, "x", {"015": "remove", "016": "c", "flagged": "keep"})
    table = gric_ray.split(out, sets=["x"], group_by="Patient", folds=5)
    labels, found = data.by_id(table, "label"), data.by_id(table, "split")
    assert (len(table), "015" in labels, labels["016"], labels["flagged"]) == (20, False, "c", None)
    assert len({found[row["id"]] for row in others}) == 1


def test_the_command_prints_each_class_and_names_those_that_cannot_be_spread(tmp_path, capsys):
    rows = images(50, labels="a") + images(2, 50, ["=rare"]) + images(9, 60, ["video"])
    rows[-9:] = [row | {"duplicate_group": "g"} for row in rows[-9:]]
    out, to = write_audit(tmp_path, {"x": rows}, has_scenes=False), tmp_path / "split.csv"
    assert main(["split", str(out), "--ratios", "train=0.8,test=0.2", "--folds", "2", "--to", str(to)]) == 0
    printed, notes = capsys.readouterr()
    assert printed.split()[:5] == ["class", "fold1", "fold2", "test", "images"]
    assert "a 20 (40%) 20 (40%) 10 (20%) 50" in " ".join(printed.split())
    assert "'=rare' cannot be spread as asked: there is no image in test, because it has only 2 images" in notes
    assert "'video' cannot be spread" in notes
    assert "duplicate_group is used instead" in notes
    assert read_csv(to)[50]["label"] == "'=rare"


def test_a_refused_split_changes_nothing(tmp_path):
    out = write_audit(tmp_path, {"x": images(10), "flagged": [{"id": "1", "is_clean": False}]})
    before = contents(tmp_path)
    for options, message in (
        ({"ratios": {"train": 0.8, "test": 0.1}}, "add up to 1"),
        ({"ratios": {"train": 1}}, "two splits or more"),
        ({"ratios": {"train": 1, "test": 0}}, "above 0"),
        ({"ratios": {"train": 1, "test": float("nan")}}, "above 0"),
        ({"ratios": {"../up": 0.5, "test": 0.5}}, "letters and digits"),
        ({"ratios": {"test": 0.5, "Test": 0.5}}, "one name"),
        ({"ratios": {"train": 0.9, "fold1": 0.1}, "folds": 2}, "one name"),
        ({"folds": 1}, "from 2"),
        ({"group_by": "nurse"}, "no kept image has a value for 'nurse'"),
        ({"sets": ["flagged"]}, "nothing to split"),
        ({"sets": ["z"]}, "choose among"),
        ({"to": tmp_path / "split.txt"}, "without their splits"),
        ({"to": tmp_path / "x.parquet"}, "would overwrite a source"),
        ({"to": out / "assignments/split.csv"}, "a part of the results"),
        ({"format": "parquet"}, "needs --copy-to"),
        ({"copy_to": tmp_path}, "not empty"),
    ):
        with pytest.raises(InputError, match=message):
            gric_ray.split(out, **options)
    assert main(["split", str(out)]) == 1
    assert contents(tmp_path) == before


def test_a_killed_split_resumes_and_a_damaged_memory_is_refused(tmp_path):
    out = write_audit(tmp_path, {"x": images(60)})
    with killed_after(3, out):  # the lease and two working files come before the assignments
        gric_ray.split(out, to=tmp_path / "first.csv")
    assert not (out / "assignments").exists() or not contents(out / "assignments")
    gric_ray.split(out, to=tmp_path / "second.csv")
    assert read_csv(tmp_path / "first.csv") == read_csv(tmp_path / "second.csv")
    (stored,) = out.glob("assignments/*/*.parquet")
    stored.write_bytes(b"?")
    with pytest.raises(InputError, match="is damaged"):
        gric_ray.split(out)


def test_rows_that_come_in_many_batches_give_the_same_split(tmp_path, monkeypatch):
    rows = {"x": [row | {"scene_group": str(number // 2)} for number, row in enumerate(images(130))]}
    monkeypatch.setattr(plan, "_IMPROVED_GROUPS", 5)
    expected = splits(write_audit(tmp_path / "whole", rows))
    monkeypatch.setattr(plan, "_BATCH_ROWS", 7)
    assert splits(write_audit(tmp_path / "batched", rows)) == expected


def test_a_released_folder_can_be_split(tmp_path):
    out = shutil.copytree(data.ROOT / "tests/formats/2", tmp_path / "result")
    assert ids(gric_ray.split(out)) == kept(out, kinds=list(KINDS))


def test_image_files_are_copied_by_split_and_keep_it_when_renamed(in_process, settings, tmp_path, warned):
    source, out = data.write_folder(tmp_path / "photos", data.scenes(8)), tmp_path / "out"
    (source / "metadata.csv").write_text(
        "file_name,label,patient\n" + "".join(f"{id_},{id_.split('/')[0]},{id_[-5]}\n" for id_ in data.scenes(8))
    )
    gric_ray.audit(source, out=out, settings=settings)
    by_patient = defaultdict(set)
    for (_, id_), name in splits(out, folds=2, group_by="patient").items():
        by_patient[id_[-5]].add(name)
    assert {len(names) for names in by_patient.values()} == {1}

    before = data.by_id(gric_ray.split(out, folds=4, copy_to=tmp_path / "copy"), "split")
    assert contents(tmp_path / "copy") == {f"{name}/{id_}": (source / id_).read_bytes() for id_, name in before.items()}
    (source / "metadata.csv").unlink()
    for path in list(source.glob("*/*.png")):
        os.rename(path, path.with_name(f"renamed-{path.name}"))
    gric_ray.audit(source, out=out, settings=settings)
    (source / (changed := min(before).replace("/", "/renamed-"))).write_bytes(b"other")
    after = data.by_id(gric_ray.split(out, folds=4), "split")
    assert {id_.replace("renamed-", ""): name for id_, name in after.items()}.items() < before.items()
    assert changed not in after
    assert any(changed in note for note in warned)
