from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter
from sklearn.metrics import average_precision_score

from gric_ray import Settings
from gric_ray.auditing import quality
from gric_ray.auditing.ensemble import STRAY_THRESHOLD, FoldEnsemble
from gric_ray.auditing.label_report import PredictionCounts
from gric_ray.data.decoding.decode import to_rgb
from gric_ray.data.decoding.image_stats import IMAGE_STATS, measure
from gric_ray.data.rows import Batch
from gric_ray.detection.fitting.feedback import Feedback
from gric_ray.detection.fitting.priors import Priors
from tests.support import data

SPOILS = {
    "blank": lambda image: Image.new("RGB", image.size, "grey"),
    "dark": lambda image: ImageEnhance.Brightness(image).enhance(0.1),
    "overexposed": lambda image: ImageEnhance.Brightness(image).enhance(4),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(3)),
    "tiny": lambda image: image.resize((20, 15)),
    "odd_shape": lambda image: image.resize((600, 60)),
}


def image_stats(images):
    return np.frombuffer(b"".join(measure(image, image.size, b"") for image in images), IMAGE_STATS)


@pytest.mark.parametrize("flag", SPOILS)
def test_a_spoiled_picture_is_flagged_among_good_ones_and_not_among_its_like(flag):
    good = [data.scene(seed) for seed in range(20)]
    spoiled, column = image_stats(map(SPOILS[flag], good)), quality.FLAGS.index(flag)
    usual = quality.QualityBaseline.of(np.concatenate([image_stats(good), spoiled[:2]]))
    assert (usual.badness(image_stats(good)) < 1).all()
    assert (usual.badness(spoiled)[:, column] > 1).all()
    assert (np.mean(quality.QualityBaseline.of(spoiled).badness(spoiled)[:, column] > 1) > 0.1) == (flag == "blank")


@pytest.mark.parametrize("side", [12, 60])
def test_a_product_on_white_is_not_overexposed_unless_it_is_washed_out_itself(side):
    (product := Image.new("RGB", (160, 160), "white")).paste(data.scene(0).resize((side, side)), (70, 160 - side))
    washed_out = product.point(lambda value: 225 + value // 4)
    usual = quality.QualityBaseline.of(image_stats(data.scene(seed) for seed in range(20)))
    assert (usual.badness(image_stats([product, washed_out]))[:, 2] > 1).tolist() == [False, True]


@pytest.mark.parametrize(("colour", "corner"), [("white", 0), ("#eee", 0), ("black", 255), ("yellow", 255)])
def test_an_icon_on_transparency_is_shown_on_a_ground_that_sets_it_off(colour, corner):
    ImageDraw.Draw(icon := Image.new("RGBA", (64, 64))).ellipse((8, 8, 56, 56), colour)
    assert to_rgb(icon).getpixel((0, 0)) == (corner,) * 3
    assert to_rgb(Image.new("RGBA", (8, 8))).getextrema() == ((255, 255),) * 3


def dirty(seed):
    rows, strays = data.blobs(400, seed, d=64, classes=6), data.blobs(16, seed, d=64, classes=1, world=1)
    labels = np.concatenate([rows.labels, rows.labels[:16]])
    labels[:16] = [f"c{(int(label[1]) + 1) % 6}" for label in labels[:16]]
    return Batch(np.arange(416), labels, np.vstack([rows.features, strays.features])), rows.labels[:16]


@pytest.mark.parametrize("seed", range(3))
def test_strays_of_one_kind_and_wrong_labels_are_found(seed):
    rows, true_labels = dirty(seed)
    found = FoldEnsemble.fit(rows, Priors(), Settings()).judge(rows)
    assert (found.stray_scores[400:] > STRAY_THRESHOLD).all()
    assert np.mean(found.stray_scores[16:400] > STRAY_THRESHOLD) < 0.05
    assert list(np.flatnonzero(found.label_scores[:400] > 0)) == list(range(16))
    assert list(found.suggested[:16]) == list(true_labels)

    unlabelled = replace(rows, labels=np.full(416, "", object))
    found = FoldEnsemble.fit(unlabelled, Priors(), Settings()).judge(unlabelled)
    assert average_precision_score(rows.ids >= 400, found.stray_scores) > 0.8
    assert np.isnan(found.label_scores).all()


def test_labels_that_say_nothing_of_the_images_are_not_called_wrong():
    rows = dirty(0)[0]
    dates = replace(rows, labels=np.array([f"day {n % 5}" for n in range(416)], object))
    assert np.mean(FoldEnsemble.fit(dates, Priors(), Settings()).judge(dates).label_scores > 0) < 0.01


def test_decisions_move_stray_scores():
    rows = dirty(0)[0]
    before, kept, removed = (
        FoldEnsemble.fit(rows, Priors(), Settings(), None, feedback).judge(rows).stray_scores[408:].mean()
        for feedback in (
            None,
            Feedback(rows.features[:0], rows.features[400:408]),
            Feedback(rows.features[400:408], rows.features[:0]),
        )
    )
    assert kept < STRAY_THRESHOLD < before < removed


@pytest.mark.parametrize("size", [1, 2, 5])
def test_an_image_is_no_stray_for_being_of_a_rare_class_but_a_stray_in_that_class_is(size):
    rows, rare = data.blobs(200, d=64, classes=4), data.blobs(size, d=64, classes=1, world=1)
    stray = data.blobs(int(size > 1), d=64, classes=1, world=2)
    labels = np.array([*rows.labels, *["rare"] * (size + len(stray))], object)
    rows = Batch(np.arange(len(labels)), labels, np.vstack([rows.features, rare.features, stray.features]))
    scores = FoldEnsemble.fit(rows, Priors(), Settings()).judge(rows).stray_scores
    assert (scores[200:] > STRAY_THRESHOLD).tolist() == [False] * size + [True] * len(stray)


def label_report(rows):
    ensemble = FoldEnsemble.fit(rows, Priors(), Settings())
    said = ensemble.judge(rows)
    columns = {"label": rows.labels, "suggested_label": said.suggested, "label_score": said.label_scores}
    quality_flags = pa.array([[]] * len(rows), pa.list_(pa.string()))
    table = pa.table(columns | {"quality": quality_flags, "is_duplicate": [False] * len(rows)})
    confident = pa.chunked_array([said.is_confident])
    in_pieces = PredictionCounts.of(table[:100], confident[:100]) + PredictionCounts.of(table[100:], confident[100:])
    assert in_pieces == PredictionCounts.of(table, confident)
    return in_pieces.report(ensemble.label_model.error_rate)


@pytest.mark.parametrize("wrong", [0, 30])
def test_the_label_report_counts_the_wrong_labels_and_names_the_confusion(wrong):
    rows = data.blobs(400, d=64, classes=4)
    rows.labels[np.flatnonzero(rows.labels == "c0")[:wrong]] = "c1"
    report = label_report(rows)
    assert (report.accuracy, report.wrong_estimate, report.is_weak) == (1 - wrong / 400, wrong, False)
    assert wrong <= report.wrong_estimate_high <= 1.2 * wrong
    assert [(c.label, c.predicted, c.images) for c in report.confusions] == [("c1", "c0", 30)] * bool(wrong)


def test_the_estimated_range_holds_mistakes_on_images_that_lie_between_two_classes():
    rows, random = data.blobs(800, d=64, classes=4), np.random.default_rng(0)
    first, second = (np.flatnonzero(rows.labels == label)[:120] for label in ("c0", "c1"))
    share = random.uniform(size=(120, 1))
    rows.features[first] = share * rows.features[first] + (1 - share) * rows.features[second]
    wrong, report = (share < 0.5).sum(), label_report(rows)
    assert report.wrong_estimate <= wrong
    assert report.wrong_estimate_high > max(report.wrong_estimate, wrong / 2)


@pytest.mark.parametrize("share_of_the_largest", [0.5, 0.93])
def test_the_label_report_calls_the_check_weak_where_labels_cannot_be_predicted(share_of_the_largest):
    labels = np.where(np.arange(300) < 300 * share_of_the_largest, "a", "b").astype(object)
    report = label_report(replace(data.blobs(300, d=64, classes=1), ids=np.arange(300), labels=labels))
    assert "weak" in report.sentences()[2]
