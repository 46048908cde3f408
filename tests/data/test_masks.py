"""Which pictures of a source are images: masks and excluded files are not."""

import pytest

from gric_ray import InputError, Settings
from gric_ray.data.exclusion import is_excluded
from gric_ray.data.sources import file_ranges
from tests.support import data

PNG = data.encoded(data.picture((9, 9, 9), 0))

# Each file with its label, or False if it is a mask.
LAYOUTS = {
    "beside": {"a/x (1).png": "a", "a/x (1)_mask.png": False, "a/x (1)_mask_1.png": False, "b/face_mask.jpg": "b"},
    "mvtec": {
        **{"train/good/0.png": "good", "test/good/0.png": "good", "test/cut/0.png": "cut"},
        "ground_truth/cut/0_mask.png": False,
    },
    "mirrored": {"images/a/0.jpg": "a", "images/b/0.jpg": "b", "masks/a/0.png": False, "masks/b/0.png": False},
    "in classes": {"a/images/0.png": "a", "a/masks/0.png": False, "b/images/0.png": "b", "b/masks/0.png": False},
    "no classes": {"images/0.jpg": None, "images/1.jpg": None, "masks/0.png": False, "masks/1_mask.png": False},
    "a class of masks": {"masks/0.jpg": "masks", "gloves/0.jpg": "gloves", "test/0.jpg": "test"},
}


def labels(source, folder, **options):
    found = data.listed(source, folder / "listing", **options)
    return {id_.removeprefix(f"{source.name}/"): label for id_, (label, _) in found.items()}


def packed(kind, folder, names):
    write = {"": data.write_folder, ".tar": data.write_tar, ".zip": data.write_zip}[kind]
    return write(folder / f"source{kind}", dict.fromkeys(names, PNG))


@pytest.mark.parametrize("kind", ["", ".tar", ".zip"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_picture_is_a_mask_only_where_its_image_exists(tmp_path, monkeypatch, layout, kind):
    source = packed(kind, tmp_path, files := LAYOUTS[layout])
    expected = {name: label for name, label in files.items() if label is not False}
    assert labels(source, tmp_path) == expected
    monkeypatch.setattr(file_ranges, "MAX_SHARD_FILES", 1)  # a mask and its image are then listed by different tasks
    assert labels(source, tmp_path) == expected
    assert labels(source, tmp_path, masks_as_images=True).keys() == files.keys()


def test_masks_that_are_named_alone_are_images(tmp_path):
    source = packed("", tmp_path, LAYOUTS["beside"])
    assert len(data.listed(f"{source}/*/*_mask*", tmp_path / "listing")) == 3


@pytest.mark.parametrize("kind", ["", ".tar", ".zip"])
def test_excluded_files_take_their_masks_along_and_do_not_pass_for_classes(tmp_path, kind):
    names = ["set/a/0.png", "set/a/1.png", "set/a/1_mask.png", "set/b/0.png", "thumbs/0.png"]
    found = labels(packed(kind, tmp_path, names), tmp_path, exclude=("thumbs", "a/1.png"))
    assert found == {"set/a/0.png": "a", "set/b/0.png": "b"}


def test_lists_and_tables_are_filtered_too(tmp_path):
    source = packed("", tmp_path, ["a/0.png", "b/0.png"])
    (source / "list.txt").write_text("a/0.png 1\nb/0.png 2\n")
    assert labels(source / "list.txt", tmp_path, exclude=(f"{source}/b",)) == {"a/0.png": "1"}
    table = data.write_parquet(
        tmp_path / "t.parquet", {"id": ["p", "q"], "path": ["x.png", "y.gif"], "image": [PNG] * 2}
    )
    assert labels(table, tmp_path, exclude=("*.gif",)) == {"p": None}
    with pytest.raises(InputError, match="--exclude leaves no images"):
        labels(source, tmp_path, exclude=("*.png",))


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        *((p, True) for p in ["*.gif", "cat", "cat/", "*/cat/*", "cat/[1].gif", "/train", "**/*.{png,gif}", "./train"]),
        *((p, False) for p in ["*.png", "ca", "/cat", "train/*.gif", "CAT"]),
    ],
)
def test_patterns(pattern, matches):
    assert is_excluded("train/cat/[1].gif", (pattern,)) is matches


def test_a_bad_pattern_is_refused():
    with pytest.raises(InputError, match="must stand alone"):
        is_excluded("x", ("a**b",))
    with pytest.raises(InputError, match="--exclude must be a pattern"):
        Settings(exclude=[""])
