import io
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import ray
import torch
from PIL import Image

import gric_ray
from gric_ray import InputError, Scorer, Settings
from tests.support import data, processes
from tests.support.data import assert_same_scores

COLOUR = np.asarray(data.scene(0, (200, 90, 40), (48, 40)))
GREY = COLOUR[:, :, 0]
WITH_ALPHA = np.dstack([COLOUR, GREY])
# Each array, with the plain one that shows the same.
ARRAYS = {
    "height, width": (GREY, GREY),
    "one channel last": (GREY[:, :, None], GREY),
    "one channel first": (GREY[None], GREY),
    "channels last": (COLOUR, COLOUR),
    "channels first": (COLOUR.transpose(2, 0, 1), COLOUR),
    "alpha last": (WITH_ALPHA, WITH_ALPHA),
    "alpha first": (WITH_ALPHA.transpose(2, 0, 1), WITH_ALPHA),
    "grey with alpha": (WITH_ALPHA[:, :, 1:3], WITH_ALPHA[:, :, 1:3]),
    "a batch of one": (COLOUR.transpose(2, 0, 1)[None], COLOUR),
    "floats to 1": (COLOUR.transpose(2, 0, 1) / np.float32(255), COLOUR),
    "floats that overshoot": (np.where(GREY > 200, 1.04, -0.03), (GREY > 200) * np.uint8(255)),
    "floats to 255": (COLOUR.astype(np.float64), COLOUR),
    "int64": (COLOUR.astype(np.int64), COLOUR),
    "booleans": (GREY > 200, (GREY > 200) * np.uint8(255)),
}


def png(pixels):
    return data.encoded(Image.fromarray(pixels))


@pytest.fixture(scope="module")
def scorer(reference):
    return Scorer.load(reference.folder)


def assert_as_in_the_job(scorer, result, name, folder):
    expected = result.scores(name).drop_columns(["label", "q_value", "stray_group"])
    table = scorer.score([folder / id_ for id_ in expected["id"].to_pylist()])
    assert table["error"].null_count == len(table)
    assert_same_scores(table.drop_columns("error").add_column(0, "id", expected["id"]), expected)


def test_it_gives_a_jobs_scores(scorer, reference, images):
    assert_as_in_the_job(scorer, reference, "id_test", images / "id_test")
    assert_as_in_the_job(scorer, reference, "new", images / "new")


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"detectors": "odin,fused", "decoding": "exact"}], ids=str)
def test_it_follows_the_fit_in_precision_and_in_methods_that_need_pixels(
    in_process, images, settings, tmp_path, options
):
    settings = replace(settings, flag_camera_changes=True, **options)
    result = gric_ray.run(images / "id", score={"new": images / "new"}, out=tmp_path, settings=settings)
    assert_as_in_the_job(Scorer.load(tmp_path, threads=1), result, "new", images / "new")


def test_deep_images_get_the_window_of_the_fit_as_files_pillow_images_and_arrays(in_process, settings, tmp_path):
    def deep(seed):
        return np.asarray(data.scene(seed))[:, :, 0].astype(np.uint16) * 7 + 3000

    trusted = data.write_folder(tmp_path / "id", {f"{n}.tif": data.tiff(deep(n)) for n in range(25)})
    new = data.write_folder(tmp_path / "new", {"dark.tif": data.tiff(dark := deep(99) - 400)})
    result = gric_ray.run(trusted, score={"new": new}, out=tmp_path / "out", settings=settings)
    assert_as_in_the_job(scorer := Scorer.load(result.detector), result, "new", new)
    rows = scorer.score([new / "dark.tif", Image.open(new / "dark.tif"), dark, dark[None], dark / 65535]).to_pylist()
    assert [row["ood_score"] for row in rows[1:4]] == pytest.approx([rows[0]["ood_score"]] * 3)
    assert "no window is known for images of float64" in rows[4]["error"]  # its scale could be anything
    with pytest.raises(InputError, match="map images differently"):
        Scorer.load(result.detector, settings=Settings(value_range=(0, 65535)))


def test_every_form_of_one_image_gives_one_score(scorer, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    contents = data.encoded(Image.fromarray(np.rot90(COLOUR)), exif=exif)
    (path := tmp_path / "turned.png").write_bytes(contents)
    tensor = torch.from_numpy(COLOUR.copy()).permute(2, 0, 1) / 255
    forms = [path, str(path), contents, bytearray(contents), io.BytesIO(contents), {"bytes": None, "path": str(path)}]
    (expected,) = scorer.score(png(COLOUR)).to_pylist()
    for form in [*forms, Image.open(path), COLOUR, tensor]:
        assert scorer.score(form).to_pylist() == [expected], type(form)
    assert len(scorer.score(torch.stack([tensor] * 5))) == len(scorer.score(COLOUR for _ in range(5))) == 5
    assert scorer.score(np.array([str(path)] * 2))["ood_score"].to_pylist() == pytest.approx(
        [expected["ood_score"]] * 2
    )
    assert len(scorer.score(np.frombuffer(contents, np.uint8))) == 1
    assert scorer.score([]).schema == scorer.score([path]).schema == scorer.score([b""]).schema


@pytest.mark.parametrize("form", ARRAYS)
def test_an_array_of_any_usual_shape_scores_as_its_file(scorer, form):
    array, plain = ARRAYS[form]
    assert scorer.score([array]).to_pylist() == scorer.score([png(plain)]).to_pylist()


def test_a_dataset_takes_those_arrays_too_and_gives_others_an_error_row(local_ray, scorer):
    def scores(arrays):
        dataset = ray.data.from_items([{"image": array} for array in arrays], override_num_blocks=1)
        return gric_ray.score_dataset(scorer.detector, dataset).select_columns(["ood_score", "error"]).take_all()

    # Ray wants one dtype in a column.
    arrays = [array for array, _ in ARRAYS.values() if array.dtype == np.uint8]
    for some in ([*arrays, np.zeros((9, 40, 48), np.uint8), np.zeros(5, np.uint8)], [ARRAYS["floats to 1"][0]] * 2):
        expected = scorer.score(some).select(["ood_score", "error"]).to_pylist()
        assert scores(some) == [pytest.approx(row) for row in expected]


def test_a_bad_image_gives_a_row_with_its_reason(reference, tmp_path):
    scorer = Scorer.load(reference.folder, settings=Settings(max_pixels=10_000, max_bytes=20_000))
    (tmp_path / "large.png").write_bytes(bytes(20_001))
    bad = [
        (b"", "the file is empty"),
        (b"<html>", "not an image in a known format"),
        (png(COLOUR)[:900], "damaged image"),
        (Image.open(io.BytesIO(png(COLOUR)[:900])), "damaged image"),
        (tmp_path / "absent.png", "no such file"),
        (tmp_path, "no such file"),
        ("", "cannot read"),
        ("a\0b", "cannot read"),
        (tmp_path / "large.png", "too many bytes"),
        (Image.new("RGB", (101, 100)), "too many pixels"),
        (np.zeros((101, 100), np.uint8), "too many pixels"),
        (Image.new("RGB", (0, 0)), "not an image"),
        (np.zeros((0, 4, 3), np.uint8), "not an image"),
        (np.full((8, 8), "x"), "not an image"),
        (torch.ones(3, 8, 8, requires_grad=True), "not an image"),
        (COLOUR / 127.5 - 1, "no window is known"),  # normalised for some model
        (GREY / 100, "no window is known"),  # the same, of a bright image
        (np.full((8, 8), np.nan), "no window is known"),
        (GREY.astype(np.uint16), "no window is known"),
        (np.zeros((9, 40, 48), np.uint8), "too many bands"),
        (None, "not an image"),
    ]
    rows = scorer.score([image for one, _ in bad for image in (one, COLOUR)]).to_pylist()
    assert [row["error"][: len(start)] for row, (_, start) in zip(rows[::2], bad, strict=True)] == [s for _, s in bad]
    assert {(row["ood_score"], row["is_ood"]) for row in rows[::2]} == {(None, None)}
    assert [row["ood_score"] for row in rows[1::2]] == pytest.approx([rows[1]["ood_score"]] * len(bad))


def test_a_value_range_maps_deep_images_that_the_fit_never_met(reference, scorer):
    windowed = Scorer.load(reference.folder, settings=Settings(value_range=(0, 2550), false_alarm_rate=0.5))
    deep = GREY.astype(np.uint16) * 10
    expected = scorer.score(GREY)["ood_score"].to_pylist() * 2
    assert windowed.score([deep, data.tiff(deep)])["ood_score"].to_pylist() == pytest.approx(expected)
    assert windowed.detector.false_alarm_rate == 0.5


def test_threads_get_their_own_scores_and_leave_pillows_settings_as_they_were(scorer):
    files = [*data.colours(20, 200).values(), b"?"] * 3
    before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        together = pa.concat_tables(pool.map(scorer.score, files))
    assert together.equals(pa.concat_tables(map(scorer.score, files)))
    assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == before


def test_it_needs_no_ray(reference, images):
    program = "import sys; sys.modules['ray'] = None; import gric_ray\n"
    program += "print(gric_ray.Scorer.load(sys.argv[1]).score(sys.argv[2])['is_ood'][0])"
    code, out, err = processes.finished([sys.executable, "-c", program, reference.folder, images / "new/000.png"])
    assert (code, out, err) == (0, "True\n", "")


def test_what_would_break_the_calibration_is_refused(reference, settings, tmp_path):
    for options, message in [({"precision": "int8"}, "the detector needs"), ({"adapt": True}, "need the whole set")]:
        with pytest.raises(InputError, match=message):
            Scorer.load(reference.folder, settings=Settings(**options))
    unknown = gric_ray.OutlierDetector("knn").fit(data.blobs(100).features).detector_
    with pytest.raises(InputError, match="unknown model"):
        Scorer.load(unknown)
    with pytest.raises(InputError, match="gives 24 dimensions, and the detector takes 16"):
        Scorer.load(unknown, settings=settings)
    with pytest.raises(InputError, match="no detector in"):
        Scorer.load(tmp_path)
