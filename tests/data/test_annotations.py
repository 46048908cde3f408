"""Annotations as tools and people really save them."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from pycocotools import mask as masks

from gric_ray import InputError
from gric_ray.data.boxes import Canvas
from gric_ray.data.sources.layouts import LabelOptions
from tests.support import data, detection
from tests.support.detection import NAMES, boxes_in, named

SCENES = {f"{n}": detection.squares(n) for n in range(3)}
OTHERS = {f"{n}": detection.squares(n + 10) for n in range(3)}  # another split, with the same file names
PNG, OBJECTS = SCENES["0"]
YOLO, VOC = detection.yolo_text(OBJECTS), detection.voc_text("0.png", OBJECTS)
NAME_LIST = "\n".join(NAMES).encode()


@pytest.fixture
def written(tmp_path):
    return lambda files: data.write_folder(tmp_path / "x", files)


def coco(objects=None, change=lambda record: None):
    change(record := detection.coco_record(objects or {"0.png": OBJECTS}))
    return json.dumps(record).encode()


def labels(source, **options):
    return {id_: label for id_, (label, _) in data.listed(source, source.parent / ".listing", **options).items()}


def notes(source):
    return " ".join(data.discover(source).notes)


@pytest.mark.parametrize(
    ("image", "others"),
    [
        ("obj_train_data/0.png", {"obj_train_data/0.txt": YOLO, "obj.names": NAME_LIST, "train.txt": b"data/0.png"}),
        ("0.png", {"0.txt": YOLO, "classes.txt": NAME_LIST, "job.yaml": b"namespace: a\n---\nb: c"}),
        ("train/0.png", {"train/0.txt": YOLO, "train/_darknet.labels": NAME_LIST}),
        ("images/0.png", {"labels/0.txt": YOLO, "labels/classes.txt": NAME_LIST}),
        ("0.png", {"labels/0.txt": YOLO, "labels/classes.txt": NAME_LIST}),
        ("train/0.png", {"labels/train/0.txt": YOLO, "classes.txt": NAME_LIST}),
        ("JPEGImages/0.png", {"labels/0.txt": YOLO, "Annotations/0.xml": VOC, "voc.names": NAME_LIST}),
        ("VOCdevkit/VOC2007/JPEGImages/0.png", {"VOCdevkit/VOC2007/Annotations/0.xml": VOC}),
        ("train/0.png", {"train/0.xml": VOC}),
        ("images/0.png", {"annotations/xmls/0.xml": VOC}),
        ("train_images/0.png", {"train_annots/0.xml": VOC}),
        ("images/0.png", {"0.xml": VOC}),
        (
            "0.png",
            {"0.xml": b"\n<?xml version='1.0'?>" + VOC.replace(b"annotation", b"Annotation").replace(b"xmin", b"XMin")},
        ),
        ("0.png", {"0.xml": VOC.decode().replace(">200<", ">0<").encode("utf-16")}),
        (
            "0.png",
            {
                "0.xml": VOC.replace(b"</xmax>", b",0</xmax>").replace(
                    b"<pose>", b"<part><name>hand</name></part><pose>"
                )
            },
        ),
        ("images/0.png", {"train.json": coco()}),
        ("images/0.png", {"Annotations/everything.json": b"\xef\xbb\xbf" + coco()}),
        ("images/0.png", {"my export.json": coco(), "settings.json": b"{"}),
    ],
)
def test_annotations_are_found_wherever_tools_put_them(written, image, others):
    assert boxes_in(written({image: PNG} | others)) == {image: named(OBJECTS)}


@pytest.mark.parametrize(
    ("format", "part"), [("yolo", "images/val"), ("voc", "JPEGImages/val"), ("coco", "val"), ("metadata", "val")]
)
def test_one_split_finds_its_annotations_above_it(written, format, part):
    root = written(detection.files_of(format, OTHERS, "train") | detection.files_of(format, SCENES, "val"))
    assert boxes_in(root / part) == {f"{stem}.png": named(objects) for stem, (_, objects) in SCENES.items()}
    assert boxes_in(root)[f"{part}/0.png"] == named(OBJECTS)
    assert "not there" not in notes(root / part)


def test_a_splits_images_find_names_two_folders_above(written):
    root = written({"valid/images/0.png": PNG, "valid/labels/0.txt": YOLO, "data.yaml": f"names: {NAMES}".encode()})
    assert boxes_in(root / "valid") == {"images/0.png": named(OBJECTS)}
    assert boxes_in(root / "valid/images") == {"0.png": named(OBJECTS)}


def test_captions_and_a_neighbours_annotations_are_not_labels(written):
    classes = {
        "pets/cat/0.png": PNG,
        "pets/cat/0.txt": b"2 cats on 1 mat",
        "pets/dog/1.png": PNG,
        "pets/dog/1.xml": b"<a/>",
    }
    assert labels(written(classes | {"annotations.json": coco()}) / "pets") == {"cat/0.png": "cat", "dog/1.png": "dog"}


@pytest.mark.parametrize(
    ("line", "yaml"),
    [
        ("1 0.5 0.5 0.2 0.4", ""),
        ("\ufeff1.0\t0.5\t0.5\t0.2\t0.4\r\n\r\n", ""),
        ("1,0.5,0.5,0.2,0.4,,", ""),
        ("1, 0.5, 0.5, 0.2, 0.4", ""),
        ("1;0,5;0,5;0,2;0,4", ""),
        ("# class x y w h\n1 0.5 0.5 0.2 0.4 0.93", ""),
        ("1 0.4 0.3 0.6 0.3 0.5 0.7", ""),
        ("1 0.5 0.5 0.2 0.4 0.45 0.5 2 0.55 0.5 1", ""),
        ("1 0.5 0.5 0.2 0.4 0 0 0 0 0 0", ""),
        ("1 0.5 0.5 0.2 0.4 0.45 0.5 0.55 0.5", "kpt_shape: [2, 2]"),
    ],
)
def test_yolo_lines_of_every_kind_give_their_box(written, line, yaml):
    files = {"images/0.png": PNG, "labels/0.txt": line.encode(), "data.yaml": f"names: {NAMES}\n{yaml}".encode()}
    assert boxes_in(written(files)) == {"images/0.png": [("green", (80, 48, 120, 112))]}


def test_unreadable_and_orphaned_label_files_are_named(written):
    files = detection.files_of("yolo", SCENES) | {"labels/1.txt": b"0 0.5 nan 1 1", "labels/9.txt": YOLO}
    failure = data.listed(source := written(files), source.parent / ".listing")["images/1.png"][1]
    assert "'0 0.5 nan 1 1' is not a class number and a box" in str(failure)
    assert "name 1 image that is not there, such as labels/9.txt" in notes(source)


@pytest.mark.parametrize("kind", ["polygon", "runs", "packed runs"])
@pytest.mark.parametrize("bbox", [None, [], [0, 0, 0, 0]])
def test_a_coco_object_without_a_bbox_takes_its_outlines(written, kind, bbox):
    def without_bbox(record):
        for one, (_, (left, top, right, bottom)) in zip(record["annotations"], OBJECTS, strict=True):
            mask = np.zeros((160, 200), np.uint8, order="F")
            mask[top:bottom, left:right] = 1
            runs = np.diff(np.flatnonzero(np.diff(mask.ravel("F"), prepend=2, append=2))).tolist()
            counts = {"runs": runs, "packed runs": masks.encode(mask)["counts"].decode()}
            one |= {"bbox": bbox} | (
                {"segmentation": {"size": [160, 200], "counts": counts[kind]}} if kind in counts else {}
            )

    assert boxes_in(written({"0.png": PNG, "annotations.json": coco(change=without_bbox)})) == {"0.png": named(OBJECTS)}


def test_crowds_and_undrawn_objects_give_no_class_and_no_crop(written):
    def with_more(record):
        first = record["annotations"][0]
        crowd, undrawn = first | {"bbox": [0, 0, 200, 160], "iscrowd": 1}, {"image_id": "1", "category_id": "9"}
        record["annotations"] = [crowd, undrawn, record["annotations"][1], first | {"image_id": 77}]

    source = written({"0.png": PNG, "coco.json": coco({"0.png": [(0, (0, 0, 9, 9)), (2, (5, 5, 25, 25))]}, with_more)})
    assert (labels(source), labels(source, crop_boxes=True)) == ({"0.png": "blue"}, {"0.png#3": "blue"})
    assert "1 object with no box, such as in 0.png" in notes(source)
    assert "1 object of images that it does not list, such as id 77" in notes(source)


@pytest.mark.parametrize(
    "spelled",
    ["/home/a/set/left/0.png", "C:\\set\\Left\\0.PNG", "../../left/0.jpg", "https://a.example/left/0.png?key=1"],
)
def test_paths_from_another_machine_match_by_their_ends(written, spelled):
    files = {"left/0.png": PNG, "right/0.png": PNG, "annotations.json": coco({spelled: OBJECTS, "/old/gone.png": []})}
    assert boxes_in(source := written(files)) == {"left/0.png": named(OBJECTS), "right/0.png": []}
    assert "name 1 image that is not there, such as old/gone.png" in notes(source)


@pytest.mark.parametrize(
    ("images", "entries"), [(["a/0.png", "b/0.png"], ["/c/0.png"]), (["0.png"], ["/a/0.png", "/b/0.png"])]
)
def test_an_ambiguous_path_labels_nothing_and_is_named(written, images, entries):
    source = written(dict.fromkeys(images, PNG) | {"annotations.json": coco(dict.fromkeys(entries, OBJECTS))})
    assert labels(source) == dict.fromkeys(images)
    assert f"such as {images[0]}: their paths do not tell apart" in notes(source)


def test_metadata_parquet_gives_labels_or_boxes(written, tmp_path):
    source = written({"train/0.png": PNG})
    pq.write_table(pa.table({"file_name": ["0.png"], "label": ["cat"]}), source / "train/metadata.parquet")
    assert labels(source) == {"train/0.png": "cat"}
    pq.write_table(pa.Table.from_pylist(detection.metadata_rows({"0.png": OBJECTS})), source / "train/metadata.parquet")
    assert boxes_in(source) == {"train/0.png": named(OBJECTS)}


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("drawn_upright", [False, True])
def test_boxes_follow_an_images_exif_turn(written, orientation, drawn_upright):
    turn = {5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}[orientation]
    stored, mask = Image.open(io.BytesIO(PNG)).transpose(Image.Transpose[turn]), Image.new("L", detection.SIZE)
    mask.paste(1, box := OBJECTS[0][1])
    (exif := Image.Exif())[274] = orientation
    record = detection.coco_record(
        {"0.jpg": [(0, box if drawn_upright else mask.transpose(Image.Transpose[turn]).getbbox())]}
    )
    record["images"][0] |= {} if drawn_upright else {"width": 160, "height": 200}
    files = {"0.jpg": data.encoded(stored, "JPEG", exif=exif), "annotations.json": json.dumps(record).encode()}
    assert boxes_in(written(files)) == {"0.jpg": [("red", box)]}
    canvas = Canvas(160, 200, orientation)
    assert canvas.from_shares(canvas.to_shares((1, 2, 30, 70))) == pytest.approx((1, 2, 30, 70))


@pytest.mark.parametrize("mistake", ["yolo in pixels", "coco in shares", "voc in shares", "coco corners"])
def test_boxes_in_the_wrong_unit_are_recognised_with_their_real_place(written, mistake):
    box = (120, 80, 180, 140)
    left, top, right, bottom = detection.shares(box)
    files = {
        "yolo in pixels": {"0.txt": b"0 150 110 60 60"},
        "coco in shares": {"coco.json": coco({"0.png": [(0, (left, top, right, bottom))]})},
        "voc in shares": {"0.xml": detection.voc_text("0.png", [(0, (left - 1, top - 1, right, bottom))])},
        "coco corners": {"coco.json": coco({"0.png": [(0, (120, 80, 300, 220))] * 5})},
    }[mistake]
    (index,) = data.discover(written({"0.png": PNG} | files), options=LabelOptions(boxes=True)).unsaved.values()
    assert index.items["boxes"][0].as_py()[0]["rescaled"] == pytest.approx(detection.shares(box))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"cat/0.png": PNG}, "no COCO, YOLO, Pascal VOC or Hugging Face annotations were found"),
        ({"images/0.png": PNG, "labels/0.txt": b""}, "its annotations have no box"),
        (
            {"images/0.png": PNG, "labels/0.txt": b"Car 0 0 1 2"},
            "its label files are unreadable, such as that of images/0",
        ),
        ({"0.png": PNG, "annotations.json": coco({"other.png": OBJECTS})}, "its annotations have no box"),
        ({"all.zip": b"PK"}, "boxes are read only for a folder of image files"),
    ],
)
def test_asking_for_boxes_where_there_are_none_says_why(written, files, cause):
    with pytest.raises(InputError, match=f"--boxes needs boxes, and .* has none: {cause}"):
        boxes_in(written(files))
