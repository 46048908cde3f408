import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import gric_ray
from gric_ray import InputError, Settings
from gric_ray.auditing.boxes import crop_choice
from gric_ray.auditing.boxes.findings import EDGES, SUGGESTED_EDGES, corners_in
from gric_ray.auditing.boxes.geometry import iou
from gric_ray.cli import main
from gric_ray.data.sources.base import to_items
from gric_ray.data.sources.layouts import LabelOptions
from gric_ray.models.box_runtime import BoxRuntime, for_boxes
from gric_ray.models.encoder import Encoder
from gric_ray.models.model import describe
from tests.support import data, detection, folders, models

pytestmark = pytest.mark.usefixtures("in_process")

REPORTED = "coco-polygons-only coco-crowds yolo-pose yolo-pixel-units yolo-beside-images yolo-split-folders voc".split()


def suspects(result, name="data"):
    return {(row["id"][-7:-4], *row["faults"]): row for row in result.boxes(name).to_pylist() if row["faults"]}


@pytest.fixture
def source(tmp_path):
    return data.write_folder(tmp_path / "data", detection.files_of("yolo", detection.with_faults(24)))


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    out, tool = tmp_path_factory.mktemp("reported"), data.SHARED / "tools/make_reported_inputs.py"
    subprocess.run([sys.executable, tool, data.SHARED / "data/grocery/fit", out], check=True)
    return out


@data.needs_shared
@pytest.mark.parametrize("name", REPORTED)
def test_publicly_reported_annotations_are_read_rightly(reported, settings, tmp_path, name):
    case = json.loads((reported / "expected.json").read_text())[name]
    sources, crops = {key: reported / path for key, path in case["sources"].items()}, "--crop-boxes" in case["flags"]
    result = gric_ray.audit(sources, out=tmp_path, settings=replace(settings, crop_boxes=crops))
    for key, expected in case["expected"].items():
        assert data.by_id(result.findings(key), "label") == expected["labels"]
        assert result.errors(key)["id"].to_pylist() == expected.get("errors", [])
        (index,) = data.discover(sources[key], options=LabelOptions(crop_boxes=crops)).unsaved.values()
        boxes = {item.id: item.box for item in to_items(index.items) if item.box}
        assert boxes == {id_: pytest.approx(box, abs=0.01) for id_, box in expected.get("boxes", {}).items()}


def test_each_planted_fault_is_found_with_its_remedy(box_audit):
    found, planted = suspects(box_audit), "missing wrong_label misplaced spurious doubled outside empty".split()
    assert set(found) == {(f"{n:03}", fault) for n, fault in enumerate(planted)}
    for key, edges in {("000", "missing"): EDGES, ("002", "misplaced"): SUGGESTED_EDGES}.items():
        number, box = detection.squares(int(key[0]))[1][0]
        assert iou(np.array([corners_in(found[key], edges)]), np.array([detection.shares(box)])) > 0.5
        assert found[key]["suggested_label"] == detection.NAMES[number]
    assert found["001", "wrong_label"]["suggested_label"] == detection.NAMES[detection.squares(1)[1][0][0]]
    assert [found[key]["box"] for key in sorted(found)] == [None, 1, 1, 1, 3, 1, 1]
    counts = box_audit.run["audits"]["data"]["boxes"]
    assert (sum(counts["classes"].values()), counts["suspects"], counts["crops"]) == (99, 7, 0)
    report = Path(box_audit.folder, "report.html").read_text()
    assert (report.count("data:image/jpeg"), "Objects with no box: 1" in report) == (7, True)


@data.needs_shared
def test_real_weights_find_faults_planted_among_real_photos(tmp_path):
    from benchmarks import boxes

    source = shutil.copytree(data.SHARED / "data/cells", tmp_path / "in/cells")
    for path in sorted(source.glob("*/0[3-9]*")):
        path.unlink()
    figures = boxes.audit_with_faults(source, 0, tmp_path, None)
    assert min(figures["missing AP"], figures["spurious AP"], figures["misplaced AP"], figures["wrong_label AP"]) > 50
    assert figures["untouched flagged"] < 3


def test_new_labels_encode_nothing_and_the_old_findings_move_to_history(source, box_settings, tmp_path):
    first = suspects(detection.audit(source, out := tmp_path / "out", box_settings))
    assert suspects(detection.audit(source, out, box_settings)) == first
    assert not (out / "history").exists()
    (source / "labels/004.txt").write_bytes(detection.yolo_text(detection.squares(4)[1]))
    again = detection.audit(source, out, box_settings)
    assert (again.run["sets"]["data"]["encoded"], ("004", "doubled") in suspects(again)) == (0, False)
    assert suspects(gric_ray.Result(next((out / "history").iterdir()))) == first


def test_a_killed_audit_resumes_and_deleted_patches_are_made_again(source, box_settings, tmp_path):
    expected = detection.audit(source, tmp_path / "whole", box_settings).boxes()
    for writes in (5, 3, 9):
        with folders.killed_after(writes, out := tmp_path / "out"):
            detection.audit(source, out, box_settings)
        assert not (out / "run.json").exists()
    data.assert_same_scores(detection.audit(source, out, box_settings).boxes()[:20], expected[:20])
    assert gric_ray.clean(out) == []
    shutil.rmtree(out / "patches")
    assert set(suspects(detection.audit(source, out, box_settings))) == set(
        suspects(gric_ray.Result(tmp_path / "whole"))
    )
    assert [row["folder"] for row in gric_ray.clean(out)] == ["patches"]


def test_doubtful_classes_are_judged_from_crops_which_are_stored(source, box_settings, tmp_path, monkeypatch):
    monkeypatch.setattr(crop_choice, "_MIN_MARGIN", 9)
    result = detection.audit(source, tmp_path / "out", box_settings)
    assert 40 <= result.run["audits"]["data"]["boxes"]["crops"] <= 50
    assert [key for key in suspects(result) if "wrong_label" in key] == [("001", "wrong_label")]
    stored = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").glob("crops/*/embeddings/*/*")}
    detection.audit(source, tmp_path / "out", box_settings)
    assert gric_ray.clean(tmp_path / "out") == []
    assert stored == {path: path.stat().st_mtime_ns for path in stored} != {}


def test_a_few_images_are_checked_for_geometry_and_for_leaks(box_settings, tmp_path, capsys):
    scenes = {f"{n:03}": detection.squares(n) for n in range(4)}
    files = detection.files_of("yolo", scenes, "train") | detection.files_of("yolo", {"100": scenes["001"]}, "val")
    root = data.write_folder(tmp_path / "data", files | {"labels/train/000.txt": b"0 150 110 60 60\n1\n"})
    sets = [f"{split}={root}/images/{split}" for split in ("train", "val")]
    assert main(["audit", *sets, "--boxes", "--model", box_settings.model, "--out", str(tmp_path / "out")]) == 0
    printed, result = capsys.readouterr(), gric_ray.Result(tmp_path / "out")
    assert "Only the boxes' geometry was checked" in printed.err
    assert "boxes in the wrong unit" in printed.out
    assert set(suspects(result, "train")) == {("000", "wrong_unit", "outside"), ("000", "empty")}
    assert result.findings("val")["is_leak"].to_pylist() == [True]


@pytest.mark.parametrize("family", ["clip", "siglip", "resnet", "vit", "dinov2"])
def test_one_pass_gives_the_models_own_embedding_and_its_patches(family, tmp_path):
    spec = for_boxes(describe(getattr(models, family)(tmp_path)), None).spec
    image = np.asarray(data.scene(0, size=spec.preprocessing.crop))
    runtime = BoxRuntime(Encoder(spec=spec))
    embedding, packed = runtime.split(runtime([image, image[::-1]])[0])
    np.testing.assert_allclose(embedding, Encoder(spec=spec).start_torch()([image])[0], atol=1e-4)
    assert len(packed) == 4 + 32 * (576 if family == "dinov2" else 16)


def test_a_detector_fitted_on_a_box_audit_sees_new_images_the_same_way(box_audit, tmp_path):
    source = box_audit.run["sets"]["data"]["source"]
    result = gric_ray.run(box_audit.folder, score={"again": source}, out=tmp_path, settings=Settings(detectors="knn"))
    ours, theirs = (
        pq.read_table(folder, columns=["id", "embedding"]).sort_by("id")
        for folder in (tmp_path / "embeddings/set=again", f"{box_audit.folder}/embeddings/set=data")
    )
    np.testing.assert_allclose(ours["embedding"].to_pylist(), theirs["embedding"].to_pylist(), atol=1e-4)
    assert result.run["sets"]["again"]["scored"] == 48


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("{plain} --crop-boxes", "--crop-boxes needs boxes"),
        ("a={boxes} b={plain} --boxes", "--boxes needs boxes"),
        ("{boxes} --boxes --crop-boxes", "leave out --crop-boxes"),
        ("{boxes} --boxes --model auto", "with --boxes, name a model"),
        ("{boxes} --boxes --box-resolution 448", "--box-resolution needs DINOv2"),
        ("{boxes} --box-resolution 448", "--box-resolution needs --boxes"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(source, images, clip, tmp_path, capsys, flags, message):
    words = flags.format(boxes=source, plain=images / "id").split()
    assert main(["audit", "--model", clip, *words, "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists() or not folders.contents(tmp_path / "out")
    with pytest.raises(InputError, match="only audit takes --boxes"):
        gric_ray.embed({"a": source}, out=tmp_path / "out", settings=Settings(boxes=True))


def test_a_split_balances_the_boxes_of_a_class_that_is_never_an_images_largest(box_settings, tmp_path):
    scenes = {f"{n:03}": (detection.squares(n)[0], [(0, (0, 0, 90, 90))] * (1 + n % 4)) for n in range(60)}
    for n in range(10):
        scenes[f"{n:03}"][1].append((1, (100, 100, 120, 120)))
    detection.audit(
        data.write_folder(tmp_path / "data", detection.files_of("coco", scenes)),
        tmp_path / "out",
        box_settings,
        box_resolution=32,
    )
    for seed in range(3):
        splits = data.by_id(gric_ray.split(tmp_path / "out", ratios={"a": 0.6, "b": 0.2, "c": 0.2}, seed=seed), "split")
        counts = np.zeros((2, 3))
        for id_, split in splits.items():
            np.add.at(counts[:, "abc".index(split)], [number for number, _ in scenes[id_[-7:-4]][1]], 1)
        assert (len(splits), counts[1].tolist()) == (60, [6, 2, 2])
        np.testing.assert_allclose(counts[0], [90, 30, 30], atol=2)
