import io
import json

import numpy as np
import pytest
from PIL import Image

from gric_ray import InputError
from gric_ray.data.decoding.decode import decode
from tests.support import data
from tests.support.data import write_folder

PNG = data.encoded(data.scene(0, size=(100, 80)))


@pytest.fixture
def labels(tmp_path):
    def of(source, **reading):
        return {id_: label for id_, (label, _) in data.listed(source, tmp_path / ".listing", **reading).items()}

    return of


@pytest.mark.parametrize("pack", ["folder", "zip", "tar"])
@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("cat dog", "cat dog"),
        ("photos/cat photos/dog", "cat dog"),
        ("set/set/Train/cat set/set/Train/dog set/set/valid/cat", "cat dog cat"),
        ("seg_train/seg_train/cat seg_test/seg_test/dog", "cat dog"),
        ("train/cat test/cat extra/dog", "cat cat dog"),
        ("train test", "- -"),
        ("bus car train", "bus car train"),
        ("freight_train bullet_train", "freight_train bullet_train"),
        ("cat/2024 dog/2024", "cat dog"),
        ("cat", "cat"),
    ],
)
def test_wrappers_and_splits_are_no_classes(tmp_path, labels, pack, paths, expected):
    members = {f"{path}/{number}.png": PNG for number, path in enumerate(paths.split())}
    members |= {"__MACOSX/x/._1.png": b"?", "notes/readme.txt": b"?"}
    write = {"folder": write_folder, "zip": data.write_zip, "tar": data.write_tar}[pack]
    found = labels(write(tmp_path / f"x.{pack}", members))
    assert [found[id_] or "-" for id_ in sorted(found, key=lambda id_: id_[-5])] == expected.split()


def test_the_class_level_can_be_given_and_results_inside_a_source_do_not_change_it(tmp_path, labels):
    source = write_folder(tmp_path / "x", {"cat/a/0.png": PNG, "cat/b/1.png": PNG, "out/gric-ray.json": b"{}"})
    assert [sorted(labels(source, class_level=level).values()) for level in (None, 1)] == [["a", "b"], ["cat", "cat"]]


def test_a_zip_is_read_in_place_whatever_its_names(tmp_path):
    path = data.write_zip(tmp_path / "x.zip", {"../x.png": PNG, "é\\y.png": PNG + b"2", "/b/z.png": PNG + b"3"})
    expected = {"x.zip/x.png": (None, PNG), "x.zip/é/y.png": ("é", PNG + b"2"), "x.zip/b/z.png": ("b", PNG + b"3")}
    assert data.listed(path, tmp_path / ".listing") == expected
    path.write_bytes(path.read_bytes()[:-100])
    assert "damaged zip" in str(data.listed(path, tmp_path / ".listing")["x.zip"][1])


def test_hugging_face_metadata_gives_labels(tmp_path, labels):
    files = dict.fromkeys(["train/a.png", "train/sub/b.png", "train/unnamed.png", "test/a.png"], PNG)
    files["train/metadata.csv"] = b"file_name;Label;mood\na.png;cat;x\nsub/b.png;dog;y\ngone.png;dog;y\n"
    files["test/metadata.jsonl"] = b'{"file_name": "a.png", "label": 3, "mood": "z"}\n\n'
    source = write_folder(tmp_path / "x", files)
    assert labels(source) == {
        "test/a.png": "3",
        "train/a.png": "cat",
        "train/sub/b.png": "dog",
        "train/unnamed.png": None,
    }
    assert list(labels(source, label_column="Mood").values()) == ["z", "x", "y", None]
    assert "name 1 image that is not there" in data.discover(source).notes[-1]
    captions = {"cat/a.png": PNG, "dog/b.png": PNG, "metadata.csv": b"file_name,text\ncat/a.png,a cat\n"}
    assert list(labels(write_folder(tmp_path / "y", captions)).values()) == ["cat", "dog"]


def test_label_columns_may_have_other_names(tmp_path, labels):
    path = data.write_parquet(
        tmp_path / "x.parquet", {"img": [PNG], "coarse_label": [1], "fine_label": [7], "Kind": ["k"]}
    )
    assert [list(labels(path, label_column=name).values()) for name in (None, "kind")] == [["7"], ["k"]]


def test_webdataset_samples(tmp_path, labels):
    members = {"0.input.png": PNG, "0.output.cls": b"cat", "1.png": PNG, "1.json": b'{"label": 4, "site": "s"}'}
    members |= {"2.json": b'{"caption": "x"}', "2.png": PNG, "v1.5.png": PNG, "v1.6.cls": b"dog", "v1.6.png": PNG}
    path = data.write_tar(tmp_path / "x.tar", members)
    assert list(labels(path).values()) == ["cat", "4", None, None, "dog"]
    assert labels(path, label_column="site")["x.tar/1.png"] == "s"


def coco(*boxes):
    images = [{"id": n, "file_name": f"{n}.png", "width": 100, "height": 80} for n in (0, 1)]
    found = [{"image_id": 0, "category_id": category, "bbox": box} for category, box in boxes]
    return json.dumps(
        {"images": images, "annotations": found, "categories": [{"id": 5, "name": "cat"}, {"id": 6, "name": "no"}]}
    ).encode()


BOXES = ((5, [10, 8, 20, 16]), (6, [50, 40, 50, 40]))
YOLO = b"0 0.2 0.2 0.2 0.2\n\n1 0.5 0.5 1 0.5 1 1\n"


@pytest.mark.parametrize(
    ("folder", "files", "source"),
    [
        (
            "val2017",
            {"annotations/instances_val2017.json": coco(*BOXES), "annotations/instances_train2017.json": coco()},
            "",
        ),
        ("val2017", {"annotations/instances_val2017.json": coco(*BOXES)}, "annotations/instances_val2017.json"),
        ("train", {"train/_annotations.coco.json": coco(*BOXES)}, ""),
        ("images/train", {"labels/train/0.txt": YOLO, "data.yaml": b"names: [cat, no]"}, ""),
        ("train/images", {"train/labels/0.txt": YOLO, "data.yaml": b"names:\n  0: cat\n  1: no"}, "data.yaml"),
    ],
)
def test_coco_and_yolo_give_whole_images_or_crops(tmp_path, labels, folder, files, source):
    source = write_folder(tmp_path / "x", files | {f"{folder}/{n}.png": PNG for n in (0, 1)}) / source
    assert labels(source) == {f"{folder}/0.png": "no", f"{folder}/1.png": None}
    crops, whole = data.listed(source, tmp_path / ".listing", crop_boxes=True), np.asarray(Image.open(io.BytesIO(PNG)))
    assert {id_: label for id_, (label, _) in crops.items()} == {f"{folder}/0.png#1": "cat", f"{folder}/0.png#2": "no"}
    for (_, region), expected in zip(crops.values(), (whole[8:24, 10:30], whole[40:, 50:]), strict=True):
        np.testing.assert_array_equal(decode(region, side=8, max_pixels=10**6), expected)


def test_arrays_are_images_or_embeddings(tmp_path):
    random = np.random.default_rng(0)
    stack, vectors = random.integers(256, size=(6, 20, 24, 3), dtype=np.uint8), random.normal(size=(5000, 32))
    np.save(tmp_path / "stack.npy", np.asfortranarray(np.moveaxis(stack, 3, 1)))
    np.savez_compressed(
        tmp_path / "splits.npz", train_images=stack[:4], train_labels=[[1], [2], [3], [4]], test_images=stack[4:]
    )
    for number, image in enumerate(stack):
        (tmp_path / f"each/c{number}").mkdir(parents=True)
        np.save(tmp_path / f"each/c{number}/x.npy", image)
    expected = {"stack.npy": [None] * 6, "splits.npz": [*"1234", None, None], "each": [f"c{n}" for n in range(6)]}
    for name, wanted in expected.items():
        found, contents = zip(*data.listed(tmp_path / name, tmp_path / ".listing").values(), strict=True)
        assert list(found) == wanted
        np.testing.assert_array_equal([decode(one, side=None, max_pixels=10**6) for one in contents], stack)

    np.save(tmp_path / "e.npy", vectors.astype(np.float32))
    np.savez(tmp_path / "e.npz", X=vectors, y=np.arange(5000) % 3, ids=[f"i{n}" for n in range(5000)])
    for name, last in {"e.npy": ("e.npy/4999", ""), "e.npz": ("i4999", "1")}.items():
        batches = [batch for batch, _ in data.discover(tmp_path / name).stored.read()]
        np.testing.assert_allclose(np.vstack([batch.features for batch in batches]), vectors, rtol=1e-6)
        assert (batches[-1].ids[-1], batches[-1].labels[-1]) == last
    np.save(tmp_path / "pickled.npy", np.array([{}, {}]))
    with pytest.raises(InputError, match="no readable NumPy file"):
        data.discover(tmp_path / "pickled.npy")
