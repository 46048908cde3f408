import json
import shutil
import tempfile
import warnings
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO

import gric_ray
from gric_ray import InputError
from gric_ray.cli import main
from tests.support import data, detection, exports, folders
from tests.support.detection import BoxReviewer, boxes_in, named

pytestmark = pytest.mark.usefixtures("in_process")

SOURCES = ["yolo", "coco", "voc", "metadata"]
PNGS = [detection.squares(n)[0] for n in range(4)]
A, B, C, NEW = (10, 10, 50, 60), (100, 20, 160, 80), (60, 100, 120, 150), (130, 100, 190, 140)


def by_stem(boxes):
    return {Path(id_).stem[:3]: some for id_, some in boxes.items()}


def copy(folder, to, format, **options):
    gric_ray.export(folder, copy_to=to, format=format, **options)
    return to


def reviewed(root, box_settings, files):
    """Audit `SCENES`. Then in 000 relabel A, move B, remove its double, and add NEW."""
    detection.audit(data.write_folder(root / "data", files), root / "out", box_settings)
    reviewer = BoxReviewer(root / "out")
    doubled = reviewer.get("suspects")["suspects"][0]
    first, second, _ = reviewer.get("image", set="data", id=doubled["id"])["boxes"]
    reviewer.decide(doubled, "accept")
    reviewer.decide(first, "change", label="pink")
    reviewer.decide(second, "change", corners=detection.shares(C))
    reviewer.decide(doubled | {"key": "new-1"}, "add", label="blue", corners=detection.shares(NEW))
    return root / "out"


SCENES = {"000": (PNGS[0], [(0, A), (1, B), (1, B)]), "001": (PNGS[1], [(2, A), (2, A)]), "002": (PNGS[2], [])}
MENDED = {"000": [("pink", A), ("green", C), ("blue", NEW)], "001": named(SCENES["001"][1]), "002": []}

_corner = st.integers(-20, 220)
_objects = st.lists(st.tuples(st.integers(0, 2), st.tuples(_corner, _corner, _corner, _corner)), max_size=4)
_extras = st.dictionaries(
    st.sampled_from(["attributes", "keypoints", "score"]), st.lists(st.integers(0, 2), max_size=3)
)


@pytest.mark.parametrize("format", SOURCES)
@settings(max_examples=5, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(objects=st.lists(_objects, min_size=4, max_size=4), extras=_extras, random=st.randoms())
def test_without_decisions_same_gives_back_equal_annotations(box_settings, format, objects, extras, random):
    """Whatever their faults: boxes may be doubled, empty, inside out or outside, and both splits share an image."""
    scenes = [(PNGS[n % 3], [(0, A), *some]) for n, some in enumerate(objects)]
    files = {"LICENSE": b"MIT"} | detection.files_of(format, {"a": scenes[0], "b c": scenes[1]}, "train")
    files |= detection.files_of(format, {"a": scenes[2], "é": scenes[3]}, "val")
    for name in (name for name in files if name.endswith(".json")):
        record = json.loads(files[name])
        random.shuffle(record["annotations"])
        files[name] = json.dumps(record | {"annotations": [one | extras for one in record["annotations"]]}).encode()
    with tempfile.TemporaryDirectory() as top:
        detection.audit(data.write_folder(Path(top, "data"), files), Path(top, "out"), box_settings, box_resolution=32)
        copied = folders.contents(copy(Path(top, "out"), Path(top, "copy"), "same"))

    def parsed(name, contents):
        return [json.loads(line) for line in contents.splitlines()] if ".json" in name else contents

    assert {name: parsed(name, some) for name, some in copied.items()} == {
        n: parsed(n, some) for n, some in files.items()
    }


@pytest.mark.parametrize("source", SOURCES)
def test_decisions_reach_every_format_and_other_tools_load_it(box_settings, tmp_path, source, warned):
    with warnings.catch_warnings(action="ignore"):  # that OpenCV is absent
        from supervision import DetectionDataset

    out = reviewed(tmp_path, box_settings, detection.files_of(source, SCENES))
    loaders = {
        "yolo": lambda top: DetectionDataset.from_yolo(f"{top}/images", f"{top}/labels", f"{top}/data.yaml"),
        "voc": lambda top: DetectionDataset.from_pascal_voc(f"{top}/JPEGImages", f"{top}/Annotations"),
        "coco": lambda top: DetectionDataset.from_coco(
            str(next(top.rglob("*.png")).parent), str(next(top.rglob("*.json")))
        ),
    }
    for format in ("same", "yolo", "coco", "voc"):
        top = copy(out, tmp_path / format, format)
        assert by_stem(boxes_in(top)) == MENDED
        if load := loaders.get(source if format == "same" else format):
            dataset = load(top)
            for path, _, found in dataset:
                expected = MENDED[Path(path).stem]
                assert [dataset.classes[number] for number in found.class_id] == [label for label, _ in expected]
                np.testing.assert_allclose(found.xyxy, np.reshape([box for _, box in expected], (-1, 4)), atol=1.01)
            assert len(dataset) == 3
        for path in top.rglob("*.json"):
            record = COCO(path)
            assert len(record.anns) == len(record.dataset["annotations"]) == 5
    assert warned.count("The copy keeps 1 undecided suspect of the set data unchanged.") == 4
    assert "Boxes of the set data, by your decisions: 1 added, 2 changed, 1 removed." in warned


def test_coco_keeps_ids_polygons_and_attributes_around_the_decisions(box_settings, tmp_path):
    files = detection.files_of("coco", SCENES)
    before = json.loads(files[name := "annotations/instances_all.json"])
    after = json.loads((copy(reviewed(tmp_path, box_settings, files), tmp_path / "copy", "same") / name).read_text())
    first, second, _, *rest = before["annotations"]
    assert after["annotations"][:-1] == [first | {"category_id": 17}, second | {"bbox": [60, 100, 60, 50]}, *rest]
    assert after | {"annotations": []} == before | {
        "annotations": [],
        "categories": [*before["categories"], {"id": 17, "name": "pink"}],
    }
    assert COCO(tmp_path / "copy" / name).annToMask(after["annotations"][-1]).sum() == 60 * 40


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            ["0 .2 .2 .1 .1 .2 .2 2", *["1 .5 .5 .2 .2 .5 .5 1"] * 2],
            ["3 .2 .2 .1 .1 .2 .2 2", "1 0.45 0.78125 0.3 0.3125 .5 .5 1", "2 0.8 0.75 0.3 0.25 0 0 0"],
        ),
        (
            ["0 .1 .1 .3 .1 .2 .3", *["1 .5 .5 .7 .5 .6 .7"] * 2],
            [
                "3 .1 .1 .3 .1 .2 .3",
                "1 0.3 0.625 0.6 0.625 0.45 0.9375",
                "2 0.65 0.625 0.95 0.625 0.95 0.875 0.65 0.875",
            ],
        ),
    ],
)
def test_yolo_keeps_keypoints_and_polygons(box_settings, tmp_path, lines, expected):
    files = detection.files_of("yolo", SCENES) | {"labels/000.txt": "\r\n".join(lines).encode()}
    top = copy(reviewed(tmp_path, box_settings, files), tmp_path / "copy", "same")
    assert (top / "labels/000.txt").read_bytes().decode().split("\r\n") == [*expected, ""]
    assert yaml.safe_load((top / "data.yaml").read_text())["nc"] == 4


def test_two_coco_files_of_the_same_images_double_nothing_and_are_both_mended(box_settings, tmp_path):
    files = detection.files_of("coco", SCENES)
    files["annotations/instances_trainval.json"] = files["annotations/instances_all.json"]
    top = copy(reviewed(tmp_path, box_settings, files), tmp_path / "copy", "same")
    assert by_stem(boxes_in(top)) == MENDED
    assert len({path.read_bytes() for path in top.glob("annotations/*")}) == 1


def test_voc_keeps_comments_and_attributes(box_settings, tmp_path):
    top = copy(reviewed(tmp_path, box_settings, detection.files_of("voc", SCENES)), tmp_path / "copy", "same")
    assert "<!-- drawn twice -->" in (text := (top / "Annotations/000.xml").read_text())
    assert [pose.text for pose in ElementTree.fromstring(text).iter("pose")] == ["Left", "Left", "Unspecified"]


def test_metadata_parquet_keeps_its_types_and_loads_in_datasets(box_settings, tmp_path):
    rows = pa.Table.from_pylist(detection.metadata_rows({f"{stem}.png": some for stem, (_, some) in SCENES.items()}))
    pq.write_table(rows, sink := pa.BufferOutputStream())
    files = {f"train/{stem}.png": png for stem, (png, _) in SCENES.items()} | {
        "train/metadata.parquet": sink.getvalue()
    }
    top = copy(reviewed(tmp_path, box_settings, files), tmp_path / "copy", "same")
    assert by_stem(boxes_in(top)) == MENDED
    assert exports.load_dataset("imagefolder", top)["train"][0]["objects"]["category"] == ["pink", "green", "blue"]


@pytest.mark.parametrize(("source", "folder"), [("yolo", "images/"), ("voc", "JPEGImages/"), ("coco", "")])
def test_splits_survive_whether_they_are_one_set_or_several_or_made_anew(box_settings, tmp_path, source, folder):
    splits = {"train": SCENES, "val": {"000": (PNGS[3], [(1, C)])}}
    files = {
        name: some
        for split, scenes in splits.items()
        for name, some in detection.files_of(source, scenes, split).items()
    }
    root, expected = (
        data.write_folder(tmp_path / "data", files),
        {s: {k: named(o) for k, (_, o) in splits[s].items()} for s in splits},
    )
    one = detection.audit(root, tmp_path / "one", box_settings)
    several = detection.audit(
        {split: root / f"{folder}{split}" for split in splits}, tmp_path / "several", box_settings
    )
    for result, format in [(one, "yolo"), (one, "coco"), (several, "voc"), (several, "same")]:
        top = copy(result.folder, tmp_path / f"as-{format}", format)
        assert {split: by_stem(boxes_in(top / split)) for split in splits} == expected
    assert yaml.safe_load((tmp_path / "as-yolo/data.yaml").read_text())["val"] == "val/images"
    for result, format in [(one, "same"), (several, "same"), (several, "yolo")]:
        gric_ray.split(
            result.folder, ratios={"train": 0.5, "val": 0.5}, copy_to=(top := tmp_path / "split"), format=format
        )
        found = [some for split in splits for some in boxes_in(top / split).values()]
        assert sorted(found) == sorted(some for split in expected.values() for some in split.values())
        shutil.rmtree(top)


@pytest.mark.parametrize("source", ["yolo", "voc", "coco"])
def test_an_image_that_had_no_annotation_gets_its_first_box(box_settings, tmp_path, source):
    scenes = {f"{n:03}": detection.squares(n) for n in range(1, 30)}
    files = detection.files_of(source, scenes)
    files[next(iter(files)).replace("001", "000")], objects = detection.squares(0)
    reviewer = BoxReviewer(
        detection.audit(data.write_folder(tmp_path / "data", files), tmp_path / "out", box_settings).folder
    )
    proposed = next(one for one in reviewer.get("suspects", fault="missing")["suspects"] if "000" in one["id"])
    reviewer.decide(proposed, "add", label=detection.NAMES[objects[0][0]], corners=detection.shares(objects[0][1]))
    found = by_stem(boxes_in(copy(tmp_path / "out", tmp_path / "copy", "same")))
    assert found["000"] == named(objects[:1])


def test_decisions_outlive_edits_to_other_boxes_and_are_not_applied_to_edited_ones(box_settings, tmp_path, warned):
    out = reviewed(tmp_path, box_settings, detection.files_of("yolo", SCENES))
    (tmp_path / "data/labels/000.txt").write_bytes(detection.yolo_text([(2, NEW), (1, B), (2, A), (1, B)]))
    assert by_stem(boxes_in(copy(out, tmp_path / "copy", "same")))["000"] == [("blue", NEW), ("green", C), ("blue", A)]
    assert any(note.startswith("Not using 2 decisions on the set data") for note in warned)


def test_flagged_images_stay_until_their_kind_is_named(box_settings, tmp_path, warned):
    scenes = SCENES | {"003": SCENES["001"]}
    detection.audit(
        data.write_folder(tmp_path / "data", detection.files_of("yolo", scenes)), out := tmp_path / "out", box_settings
    )
    assert len(boxes_in(copy(out, tmp_path / "all", "yolo"))) == 4
    assert any(note.startswith("The copy keeps 1 image flagged as a duplicate") for note in warned)
    assert len(boxes_in(copy(out, tmp_path / "clean", "yolo", kinds=["duplicate"]))) == 3


def test_a_list_of_suspects_goes_through_a_spreadsheet(box_audit, tmp_path, capsys):
    table = tmp_path / "boxes.csv"
    assert main(["export", box_audit.folder, "--boxes", "--to", str(table)]) == 0
    assert "7 suspects listed" in capsys.readouterr().out
    rows = [row | {"decision": "Accept"} for row in folders.read_csv(table)]
    next(row for row in rows if row["faults"] == "wrong_label").update(decision="relabel", new_label="PINK")
    found = by_stem(
        boxes_in(copy(box_audit.folder, tmp_path / "copy", "coco", decisions=folders.write_csv(table, rows)))
    )
    assert ({len(some) for some in found.values()}, found["001"][0][0]) == ({2}, "PINK")
    assert gric_ray.export(box_audit.folder, kinds=["missing"])["id"].to_pylist() == ["images/000.png"]
    for change, message in {"decision": "not one of accept", "box_key": "match no box"}.items():
        with pytest.raises(InputError, match=message):
            copy(
                box_audit.folder, tmp_path / "x", "coco", decisions=folders.write_csv(table, [rows[0] | {change: "x"}])
            )
    with pytest.raises(InputError, match="decisions on boxes, which only export takes"):
        gric_ray.audit(tmp_path / "copy", out=tmp_path / "x", settings=gric_ray.Settings(decisions=table))


def test_an_image_with_ambiguous_annotations_is_not_converted_to_a_background(box_settings, tmp_path):
    record = detection.coco_record({"0.png": [(0, A)], "1.png": [(0, B)]})
    files = dict(zip(["a/0.png", "b/0.png", "a/1.png"], PNGS, strict=False)) | {
        "coco.json": json.dumps(record).encode()
    }
    detection.audit(data.write_folder(tmp_path / "data", files), tmp_path / "out", box_settings)
    with pytest.raises(InputError, match=r"do not tell a/0\.png from another file"):
        copy(tmp_path / "out", tmp_path / "copy", "yolo")
    assert not (tmp_path / "copy").exists()


def test_images_of_one_name_keep_their_own_boxes_in_a_flat_folder_in_a_bucket(box_settings, tmp_path, s3):
    files = detection.files_of("yolo", {"000": SCENES["000"]}, "a") | detection.files_of(
        "yolo", {"000": SCENES["001"]}, "b"
    )
    source = s3.upload(data.write_folder(tmp_path / "data", files), "boxes/data")
    out = detection.audit(f"{source}/images", "s3://bucket/boxes/out", box_settings).folder
    found = boxes_in(copy(out, "s3://bucket/boxes/copy", "voc"))
    assert sorted(found.values()) == sorted(named(SCENES[stem][1]) for stem in ("000", "001"))


def test_class_folders_have_no_detection_format(box_settings, tmp_path):
    gric_ray.audit(data.write_folder(tmp_path / "data", data.colours(1)), out=tmp_path / "out", settings=box_settings)
    with pytest.raises(InputError, match="the set data has no annotated boxes"):
        copy(tmp_path / "out", tmp_path / "copy", "yolo")
    assert not (tmp_path / "copy").exists()
