import csv
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import gric_ray
from gric_ray import InputError, Settings
from gric_ray.data.rows import l2_normalise
from tests.support import data, processes

pytestmark = pytest.mark.usefixtures("in_process")


def stored(result, name):
    return pq.read_table(f"{result.folder}/embeddings/set={name}", partitioning=None).sort_by("id")


@data.needs_shared
def test_the_field_cases_need_no_flags(local_ray, settings, tmp_path):
    subprocess.run(
        [sys.executable, data.SHARED / "tools/make_field_inputs.py", data.SHARED / "data/grocery/fit", tmp_path],
        check=True,
    )
    cases = json.loads((tmp_path / "expected.json").read_text())
    result = gric_ray.embed({name: tmp_path / name for name in cases}, out=tmp_path / "out", settings=settings)
    for name, expected in cases.items():
        table = stored(result, name)
        assert (len(table), result.run["sets"][name]["failed"]) == (expected["rows"], 0), name
        assert Counter(table["label"].drop_null().to_pylist()) == expected.get("labels", {}), name
        if "like" in expected:
            ours, theirs = (l2_normalise(t["embedding"].to_pylist()) for t in (table, stored(result, expected["like"])))
            assert (ours * theirs).sum(axis=1).min() > 0.98, name


def frames(seeds, gain=14):
    return {f"{n:03}.tif": data.tiff(np.asarray(data.scene(n).convert("L"), np.uint16) * gain) for n in seeds}


def test_one_window_serves_a_set_and_its_later_days(local_ray, settings, tmp_path):
    source = data.write_tar(tmp_path / "frames.tar", frames(range(40)) | frames([99], gain=1))
    audit = gric_ray.audit(source, out=tmp_path / "out", settings=settings)
    assert [row["id"] for row in audit.findings().to_pylist() if "dark" in row["quality"]] == ["frames.tar/099.tif"]
    assert any(note.startswith("Images of uint16: ") for note in audit.run["notes"])
    by_distance = replace(
        settings, detectors="mahalanobis", flag_camera_changes=True
    )  # this model's weights are random
    fitted = gric_ray.fit(tmp_path / "out", out=tmp_path / "out", settings=by_distance)
    assert 2500 < fitted.encoder.levels.spans["uint16"][1] < 3600

    days = {"usual": frames(range(50, 70)), "dim": frames(range(50, 70), gain=2)}
    days = {name: data.write_folder(tmp_path / name, files) for name, files in days.items()}
    result = gric_ray.score(tmp_path / "out", days, out=tmp_path / "days")
    assert (result.verdict("usual").abnormal, result.run["sets"]["dim"]["flagged"]) == (False, 20)
    assert (result.verdict("usual").changes, result.verdict("dim").changes[0].measure) == ((), "brightness")
    with pytest.raises(InputError, match="map images differently"):
        gric_ray.score(tmp_path / "out", days, out=tmp_path / "days", settings=Settings(value_range="0:4095"))

    given = gric_ray.embed(days, out=tmp_path / "given", settings=replace(settings, value_range="0:3570"))
    assert given.run["encoder"]["levels"]["windows"] == [["uint16", 0, 3570]]
    with pytest.raises(InputError, match="does not suit the detector"):
        gric_ray.score(tmp_path / "out", {"x": tmp_path / "given/embeddings/set=dim"}, out=tmp_path / "mixed")

    older = replace(fitted, encoder=replace(fitted.encoder, levels=None))
    assert gric_ray.score(older, days, out=tmp_path / "older").run["encoder"]["levels"] is None


def test_crops_and_zips_go_through_a_job_and_write_nothing_outside(local_ray, settings, tmp_path):
    files = {"images/a.png": data.encoded(data.scene(0)), "labels/a.txt": b"0 .25 .5 .5 1\n1 .75 .5 .5 1\n"}
    sets = {"boxes": data.write_folder(tmp_path / "in/yolo", files)}
    sets["zip"] = data.write_zip(tmp_path / "in/x.zip", {"../../x.png": data.encoded(data.scene(1))})
    result = gric_ray.audit(sets, out=tmp_path / "out", settings=replace(settings, crop_boxes=True))
    gric_ray.export(result.folder, copy_to=tmp_path / "clean")
    sizes = {path.parent.name: Image.open(path).size for path in (tmp_path / "clean").rglob("*.png")}
    assert sizes == {"0": (80, 120), "1": (80, 120), "zip": (160, 120)}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean", "in", "out"]


def test_odd_names_survive_in_the_c_locale(clip, tmp_path):
    png = data.strays(3)
    names = [b"caf\xc3\xa9/\xc3\xbc.png", b"nan/lat\xe9.png", b"nan/b.png"]
    source = data.write_folder(tmp_path / "in", dict(zip(map(os.fsdecode, names), png.values(), strict=True)))
    (tmp_path / "classes.txt").write_text("café\nnan\n", "utf-8-sig")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    def command(*words):
        code, _, err = processes.finished([*processes.GRIC_RAY, *words], env=ascii_only)
        assert code == 0, err

    flags = ["--model", clip, "--lexicon", "none", "--classes", tmp_path / "classes.txt"]
    command("audit", source, "--out", tmp_path / "out", *flags)
    command("export", tmp_path / "out", "--kept", "--to", tmp_path / "kept.csv")
    with open(tmp_path / "kept.csv", encoding="utf-8-sig", errors="surrogateescape") as file:
        rows = {os.fsencode(row["path"]): row["label"] for row in csv.DictReader(file)}
    assert rows == {bytes(source) + b"/" + name: name.partition(b"/")[0].decode() for name in names}
    command("embed", f"again={tmp_path / 'kept.csv'}", "--out", tmp_path / "again", "--model", clip)
    assert sorted(stored(gric_ray.Result(tmp_path / "again"), "again")["label"].to_pylist()) == ["café", "nan", "nan"]


def test_the_results_cannot_go_into_the_source_itself(images, tmp_path):
    source = shutil.copytree(images / "new", tmp_path / "new")
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(InputError, match="--out is the source of the set x"):
        gric_ray.embed({"x": source}, out=tmp_path / "link")
