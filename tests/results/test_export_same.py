"""`--format same`, for each layout of source."""

import json
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from gric_ray import InputError
from gric_ray.jobs.export import copy_dataset
from tests.support import data, exports, folders
from tests.support.exports import labels_by_pixels, load_dataset, mask, photo, pixels
from tests.support.folders import contents

pytestmark = pytest.mark.usefixtures("in_process")

A, B, C = (photo(n) for n in range(3))  # in each source, A stays, B is removed, and C turns from dog to cat


def audited(root, settings, sources, **changes):
    """Audit sources whose images have the stems 0, 1 and 2, with the decisions above."""

    def decide(id_):
        return {"1": "remove", "2": "0" if id_.startswith("numbered") else "cat"}.get(
            id_.rpartition(".")[0][-1], "keep"
        )

    sets = {}
    for name, files in sources.items():
        encoded = {path: some.encode() if isinstance(some, str) else some for path, some in files.items()}
        sets[name] = data.write_folder(root / name, encoded) / ("all.csv" if "all.csv" in files else "")
    return exports.audited(root, settings, sets, decide, **changes)


def coco(*images):
    boxes = [(n, category) for n, (_, category) in enumerate(images, 1)]
    return json.dumps(
        {
            "info": {"year": 2024},
            "images": [
                {"id": n, "file_name": name, "width": 96, "height": 72} for n, (name, _) in enumerate(images, 1)
            ],
            "annotations": [{"id": n, "image_id": n, "category_id": c, "bbox": [1, 2, 50, 40]} for n, c in boxes],
            "categories": [{"id": 7, "name": "cat"}, {"id": 9, "name": "dog"}],
        }
    )


SOURCES = {
    "folders": {
        **{"train/cat/0.png": A, "train/dog/1.png": B, "test/dog/2.png": C, "test/dog/2_mask.png": mask(2)},
        **{"train/cat/0.txt": "a cat", "train/dog/1.txt": "a dog", "LICENSE": "MIT", "ages.csv": "id,age\n"},
    },
    "metadata": {
        **{"train/0.png": A, "train/1.png": B, "test/2.png": C},
        "train/metadata.jsonl": '{"file_name": "0.png", "label": "cat", "tags": [1]}\n{"file_name": "1.png"}\n',
        "test/metadata.jsonl": '{"file_name": "2.png", "label": "dog", "tags": [2, 3]}\n',
    },
    "listed": {
        **{"x/0.png": A, "x/1.png": B, "x/2.png": C},
        "all.csv": 'Our photos\nNote;File;Class\n"a;b";./x/0.png;cat\n;x/1.png;dog\nc;x/../x/2.png;dog\n',
    },
    "yolo": {
        **{"images/train/0.png": A, "images/train/1.png": B, "images/val/2.png": C},
        **{"labels/train/0.txt": "0 .5 .5 .2 .2\n", "labels/train/1.txt": "1 .5 .5 .2 .2\n"},
        "labels/val/2.txt": "1 .5 .5 .8 .8\n2 .1 .1 .1 .1\n",
        "data.yaml": "path: /old\ntrain: train.txt\nval: images/val\nkpt_shape: [4, 3]\nnames: [cat, dog, no]\n",
        "train.txt": "./images/train/0.png\n./images/train/1.png\n",
    },
    "coco": {
        **{"train2017/0.png": A, "train2017/1.png": B, "val2017/2.png": C},
        "annotations/instances_train2017.json": coco(("0.png", 7), ("1.png", 9)),
        "annotations/instances_val2017.json": coco(("2.png", 9)),
    },
    "voc": {
        **{"JPEGImages/0.png": A, "JPEGImages/1.png": B, "SegmentationClass/0.png": mask(1)},
        **{"Annotations/0.xml": "<a/>", "Annotations/1.xml": "<b/>", "ImageSets/Main/cat_val.txt": "0  1\n1 -1\n"},
    },
}


@pytest.fixture(scope="module")
def loose(local_ray, settings, tmp_path_factory):
    with folders.encoding_in_process(), folders.without_charts():
        audit = audited(tmp_path_factory.mktemp("loose"), settings, SOURCES)
    audit.root = audit.copy("same")
    return audit


def test_class_folders_keep_their_paths_and_side_files(loose):
    copy = contents(loose.root / "folders")
    (moved,) = [name.removesuffix(".png") for name, image in copy.items() if image == C]
    assert moved.startswith("test/cat/2-")
    others = {"train/cat/0.txt": b"a cat", "LICENSE": b"MIT", "ages.csv": b"id,age\n"}
    assert copy == {"train/cat/0.png": A, f"{moved}.png": C, f"{moved}_mask.png": mask(2), **others}


def test_metadata_keeps_its_other_fields(loose, tmp_path):
    splits = load_dataset("imagefolder", loose.root / "metadata")
    assert (labels_by_pixels(splits["train"]), labels_by_pixels(splits["test"])) == (
        {pixels(A): "cat"},
        {pixels(C): "cat"},
    )
    copy_dataset(loose.split("metadata"), tmp_path / "split", "same")
    splits = load_dataset("imagefolder", tmp_path / "split")
    found = {name: [(pixels(row["image"]), row["tags"]) for row in split] for name, split in splits.items()}
    assert found == {"validation": [(pixels(A), [1])], "train": [(pixels(C), [2, 3])]}


def test_a_file_list_keeps_its_columns_and_leads_to_the_copies(loose, tmp_path):
    header, first, second = (loose.root / "listed/all.csv").read_text().splitlines()
    assert (header, first) == ("Note;File;Class", '"a;b";./x/0.png;cat')
    assert second.startswith("c;images/2-")
    assert sorted(data.listed(loose.root / "listed/all.csv", tmp_path).values()) == sorted([("cat", A), ("cat", C)])


def test_yolo_keeps_its_boxes_and_names(loose, tmp_path):
    copy = contents(loose.root / "yolo")
    assert yaml.safe_load(copy.pop("data.yaml")) == {
        "train": "train.txt",
        "val": "images/val",
        "kpt_shape": [4, 3],
        "names": {0: "cat", 1: "dog", 2: "no"},
    }
    assert copy == {
        **{"images/train/0.png": A, "images/val/2.png": C, "train.txt": b"./images/train/0.png\n"},
        **{"labels/train/0.txt": b"0 .5 .5 .2 .2\n", "labels/val/2.txt": b"0 .5 .5 .8 .8\n2 .1 .1 .1 .1\n"},
    }
    copy_dataset(loose.split("yolo"), tmp_path / "split", "same")
    found = data.listed(tmp_path / "split", tmp_path / "listing")
    assert {id_.rpartition("/")[0]: one for id_, one in found.items()} == {
        "val/images": ("cat", A),
        "train/images": ("cat", C),
    }
    assert yaml.safe_load((tmp_path / "split/data.yaml").read_text())["val"] == "val"


def test_coco_keeps_its_ids_unless_files_are_joined(loose, tmp_path):
    copy = contents(loose.root / "coco")
    assert json.loads(copy.pop("annotations/instances_train2017.json")) == json.loads(coco(("0.png", 7)))
    assert json.loads(copy.pop("annotations/instances_val2017.json")) == json.loads(coco(("2.png", 7)))
    assert copy == {"train2017/0.png": A, "val2017/2.png": C}
    copy_dataset(loose.split("coco"), tmp_path / "split", "same")
    assert list(data.listed(tmp_path / "split/train/annotations.json", tmp_path / "listing").values()) == [("cat", C)]


def test_voc_keeps_its_annotations_masks_and_lists(loose):
    assert contents(loose.root / "voc") == {
        **{"JPEGImages/0.png": A, "SegmentationClass/0.png": mask(1)},
        **{"Annotations/0.xml": b"<a/>", "ImageSets/Main/cat_val.txt": b"0  1\n"},
    }


@pytest.mark.parametrize(
    ("name", "id_", "cause"),
    [
        ("yolo", "images/val/2.png", "YOLO's names lack that class"),
        ("coco", "val2017/2.png", "COCO's categories lack that class"),
    ],
)
def test_a_class_that_the_layout_lacks_is_refused_before_anything_is_written(loose, tmp_path, name, id_, cause):
    table = folders.write_csv(tmp_path / "d.csv", [{"set": name, "id": id_, "decision": "relabel", "label": "emu"}])
    with pytest.raises(InputError, match=cause):
        loose.copy("same", tmp_path / "copy", sets=[name], decisions=table)
    with pytest.raises(InputError, match="differ in layout"):
        copy_dataset(loose.split(name, "folders"), tmp_path / "copy", "same")
    assert not (tmp_path / "copy").exists()


def test_containers_keep_their_names_members_and_columns(settings, tmp_path):
    members = {"README": b"hello"}
    for n, (image, label) in enumerate([(A, "cat"), (B, "dog"), (C, "dog")]):
        details = json.dumps({"label": label, "n": n}).encode()
        members |= {
            f"{n}.png": image,
            f"{n}.mask.png": mask(n),
            f"{n}.cls": b"%d" % (label == "dog"),
            f"{n}.json": details,
        }
    data.write_tar(tmp_path / "tars/numbered.tar.gz", members)
    (tmp_path / "zips").mkdir()
    data.write_zip(tmp_path / "zips/z.zip", {"cat/0.png": A, "dog/1.png": B, "dog/2.png": C, "dog/2_mask.png": mask(2)})
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    images = [{"bytes": image, "path": f"{n}.png"} for n, image in enumerate([A, B, C])]
    table = pa.table({"image": images, "label": [0, 1, 1], "tags": [[1], [], [2, 3]]})
    (tmp_path / "table/data").mkdir(parents=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "table/data/train.parquet", row_group_size=2)
    card = "---\nlicense: mit\ndataset_info:\n  splits:\n  - {name: train, num_examples: 3}\n---\n# Pets\n"
    audit = audited(tmp_path, settings, {"tars": {}, "zips": {}, "table": {"README.md": card}})
    root = audit.copy("same")

    with tarfile.open(root / "tars/numbered.tar.gz") as tar:
        copy = {member.name: tar.extractfile(member).read() for member in tar}
    changed = {"2.cls": b"0", "2.json": b'{"label": "cat", "n": 2}'}
    assert list(copy.items()) == [(name, changed.get(name, some)) for name, some in members.items() if name[0] != "1"]
    with zipfile.ZipFile(root / "zips/z.zip") as archive:
        copy = {name.split("-")[0] + name[18:]: archive.read(name) for name in archive.namelist()}
    assert copy == {"cat/0.png": A, "cat/2.png": C, "cat/2_mask.png": mask(2)}
    rows = load_dataset("parquet", root / "table/data", split="train")
    assert (labels_by_pixels(rows), list(rows["tags"])) == ({pixels(A): "cat", pixels(C): "cat"}, [[1], [2, 3]])
    assert (root / "table/README.md").read_text() == "---\nlicense: mit\ndataset_info: {}\n---\n# Pets\n"

    rows = pq.read_table(audit.copy("parquet", sets=["tars", "zips"])).to_pylist()
    masks = {(row["set"], row["image"]["bytes"]): [one["bytes"] for one in row["masks"]] for row in rows}
    assert masks == {("tars", A): [mask(0)], ("tars", C): [mask(2)], ("zips", A): [], ("zips", C): [mask(2)]}
