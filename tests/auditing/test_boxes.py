import numpy as np
import pytest
from sklearn.linear_model import Ridge

from gric_ray.auditing.boxes import geometry
from gric_ray.auditing.boxes.crop_choice import Doubts
from gric_ray.auditing.boxes.findings import box_keys
from gric_ray.auditing.boxes.grid import Grid
from gric_ray.auditing.boxes.ridge import FOLDS, FoldSums
from gric_ray.auditing.boxes.thresholds import ScoreCounts
from gric_ray.data.boxes import LabelledBox
from gric_ray.data.embeddings import patches
from gric_ray.data.rows import l2_normalise

seeds = pytest.mark.parametrize("seed", range(4))


def random_boxes(seed, count=30):
    random = np.random.default_rng(seed)
    return geometry.around(random.random((count, 2)), random.uniform(0.02, 0.6, (count, 2)))


@seeds
def test_iou_is_symmetric_and_suppression_leaves_no_overlap(seed):
    overlaps = geometry.iou(boxes := random_boxes(seed), boxes)
    np.testing.assert_allclose(overlaps, overlaps.T)
    np.testing.assert_allclose(overlaps.diagonal(), 1)
    kept = geometry.suppress(boxes, np.random.default_rng(seed).random(30), 0.2, 30)
    assert np.triu(overlaps[np.ix_(kept, kept)], 1).max() < 0.2 <= overlaps[:, kept].max(axis=1).min()


@seeds
def test_the_grid_conserves_area_and_pools_means(seed):
    grid, boxes = Grid(3 + 7 * seed), random_boxes(seed)
    boxes = boxes[(geometry.sizes_of(boxes) >= 0.5 / grid.side).all(axis=1)]
    coverage, values = grid.coverage(boxes), np.random.default_rng(seed).random((grid.side**2, 2))
    np.testing.assert_allclose(coverage.sum(axis=1), grid.area_of(boxes), rtol=1e-5)
    pooled = grid.pool(values, grid.bins(boxes, 4, 1)).mean(axis=(1, 2))
    np.testing.assert_allclose(pooled, coverage @ values / coverage.sum(axis=1, keepdims=True), rtol=1e-4)


@seeds
def test_merged_sums_give_the_ridge_regression_of_the_other_folds(seed):
    random = np.random.default_rng(seed)
    x, y, weights, folds = (
        random.normal(3, 1, (200, 6)),
        random.random((200, 2)),
        random.random(200),
        np.arange(200) % FOLDS,
    )
    total = FoldSums()
    for rows in np.array_split(random.permutation(200), 1 + 2 * seed):
        part = FoldSums()
        for fold in range(FOLDS):
            own = rows[folds[rows] == fold]
            part.add(fold, x[own], y[own], weights[own])
        total.merge(part)
    for fold, fitted in enumerate(total.fit(lambda *_: 2.0)):
        expected = Ridge(2.0).fit(x[folds != fold], y[folds != fold], weights[folds != fold])
        np.testing.assert_allclose(fitted(x), expected.predict(x), atol=1e-3)


@seeds
def test_stored_patches_keep_their_directions(seed):
    tokens = np.random.default_rng(seed).standard_t(4, (36, 384)) * 10.0**seed
    assert (patches.unpack(patches.pack(tokens)) * l2_normalise(tokens)).sum(axis=1).min() > 0.998


def test_faults_of_geometry():
    sound = LabelledBox("a", (0.2, 0.2, 0.6, 0.6))
    cases = [
        (sound, (), None),
        (sound._replace(corners=(0.21, 0.2, 0.62, 0.6)), ("doubled",), None),
        (sound._replace(label="b"), ("doubled",), None),
        (LabelledBox("c", (0.2, 0.2, 0.6, 0.54)), (), None),
        (sound._replace(is_crowd=True), (), None),
        (LabelledBox("a", None), ("empty",), None),
        (LabelledBox("a", (0.7, 0.1, 0.7, 0.3)), ("empty",), None),
        (LabelledBox("a", (0.9, 0.3, 0.7, 0.1)), ("empty",), (0.7, 0.1, 0.9, 0.3)),
        (LabelledBox("a", (-0.004, 0.8, 0.1, 1.004)), (), None),
        (LabelledBox("a", (0.8, 0.8, 1.2, 0.9)), ("outside",), (0.8, 0.8, 1, 0.9)),
        (LabelledBox("a", (1.1, 0.1, 1.3, 0.2)), ("outside",), None),
        (
            LabelledBox("a", (1, 1, 9, 9), rescaled=(0.01, 0.01, 0.09, 0.09)),
            ("wrong_unit", "outside"),
            (0.01, 0.01, 0.09, 0.09),
        ),
    ]
    assert geometry.geometric_faults([box for box, *_ in cases]) == [tuple(expected) for _, *expected in cases]


def test_a_boxs_key_outlives_changes_to_the_others():
    first, second = LabelledBox("a", (0.1, 0.1, 0.2, 0.2)), LabelledBox("a", (0.5, 0.5, 0.6, 0.6))
    keys = box_keys([first, second, second])
    assert len(set(keys)) == 3
    assert box_keys([second, second]) == keys[1:]


@seeds
def test_a_class_whose_sound_boxes_score_high_gets_a_higher_threshold_whatever_its_faults(seed):
    random, classes = np.random.default_rng(seed), np.arange(2000) % 2
    scores = np.where(is_faulty := random.random(2000) < 0.2, 0.99, random.normal(0.2 + 0.4 * classes, 0.04))
    named = dict.fromkeys(["wrong_label", "misplaced", "spurious", "stray"], scores)
    halves = (
        ScoreCounts.of({k: v[part] for k, v in named.items()}, classes[part], 2)
        for part in np.split(np.arange(2000), 2)
    )
    np.testing.assert_array_equal(scores > (next(halves) + next(halves)).thresholds()["spurious"][classes], is_faulty)


def test_crops_are_for_classes_that_patches_fail_on_and_mostly_for_their_doubtful_boxes():
    classes, ones = np.arange(4000) % 2, np.ones(4000)
    scores = {
        "class": classes,
        "predicted_iou": ones,
        "margin": ones,
        "area": 9 * ones,
        "rival_margin": -ones,
        "missing": 0 * ones,
    }
    assert not Doubts.of(scores | {"margin": 1.0 * (np.arange(4000) > 200)}, 2).need_crops
    for name in ("margin", "area"):
        hard = scores | {name: scores[name] * classes}
        chosen = (doubts := Doubts.of(hard, 2)).to_crop(hard, np.arange(4000) / 4000)
        assert (doubts.need_crops, chosen[classes == 0].sum(), chosen[classes == 1].sum()) == (True, 2000, 100)
