import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from sklearn.metrics import average_precision_score

from gric_ray import Settings
from gric_ray.auditing import quality
from gric_ray.auditing.duplicate_groups import members_of
from gric_ray.auditing.duplicate_pairs import LINK, MIN_AGREEMENT
from gric_ray.auditing.ensemble import STRAY_THRESHOLD, FoldEnsemble
from gric_ray.auditing.image_registration import agreement, signatures
from gric_ray.data.decoding.image_stats import IMAGE_STATS, measure
from gric_ray.data.rows import Batch, l2_normalise
from gric_ray.data.sources.columns import Columns
from gric_ray.detection.fitting.feedback import Feedback
from gric_ray.detection.fitting.priors import Priors
from gric_ray.engine.stages.duplicate_search import DuplicateSearch
from gric_ray.engine.stages.partitions import audit_partitions
from gric_ray.io.parallel import serially
from tests.support import data

COPIES = {
    "re-saved": lambda image: Image.open(io.BytesIO(data.encoded(image, "JPEG", quality=40))),
    "resized": lambda image: image.resize((90, 90)),
    "cropped": lambda image: image.crop((14, 3, 155, 110)),
    "mirrored": ImageOps.mirror,
    "turned": lambda image: image.rotate(90, expand=True),
    "tilted": lambda image: image.rotate(2, Image.Resampling.BICUBIC),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
}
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


@pytest.mark.parametrize("seed", range(3))
def test_a_copy_agrees_with_its_original_either_way_round_and_with_no_other(seed):
    original = data.scene(seed)
    found = image_stats([original, data.scene(seed + 10), *(change(original) for change in COPIES.values())])[
        "thumbnail"
    ]
    pairs = np.array([(0, copy) for copy in range(2, len(found))])
    for some in (pairs, pairs[:, ::-1]):
        scores, is_edit = agreement(found, some)
        assert dict(zip(COPIES, is_edit & (scores > MIN_AGREEMENT), strict=True)) == dict.fromkeys(COPIES, True)
    assert agreement(found, np.column_stack([pairs[:, 0] + 1, pairs[:, 1]]))[0].max() < 0.4
    assert agreement(np.zeros_like(found), pairs)[0].max() == 0
    shots = image_stats([original.crop((0, 0, 150, 120)), original.crop((10, 0, 160, 120))])["thumbnail"]
    assert [round(float(x[0])) for x in agreement(shots, np.array([[0, 1]]))] == [1, 0]


def test_signatures_ignore_turns_mirrors_and_contrast():
    image = np.random.default_rng(0).uniform(0, 255, (48, 48))
    vectors = l2_normalise(signatures(np.array([image, image.T, image[::-1], np.rot90(image), image / 2 + 40])))
    np.testing.assert_allclose(vectors @ vectors[0], 1, atol=1e-5)


@pytest.mark.parametrize("flag", SPOILS)
def test_a_spoiled_picture_is_flagged_among_good_ones_and_not_among_its_like(flag):
    good = [data.scene(seed) for seed in range(20)]
    spoiled, column = image_stats(map(SPOILS[flag], good)), quality.FLAGS.index(flag)
    usual = quality.QualityBaseline.of(np.concatenate([image_stats(good), spoiled[:2]]))
    assert (usual.badness(image_stats(good)) < 1).all()
    assert (usual.badness(spoiled)[:, column] > 1).all()
    assert (np.mean(quality.QualityBaseline.of(spoiled).badness(spoiled)[:, column] > 1) > 0.1) == (flag == "blank")


def test_a_chain_of_small_steps_is_not_one_group_and_equal_files_always_are():
    def groups(score):
        return np.unique(
            members_of(np.array([(n, n + 1, score) for n in range(39)], LINK))["group"], return_counts=True
        )[1]

    assert (list(groups(0.95)), list(groups(1))) == ([5] * 8, [40])


@pytest.mark.parametrize("seed", range(2))
def test_a_search_in_cells_finds_the_copies_and_survives_many_equal_rows(tmp_path, seed):
    rows, random = data.blobs(6000, seed, d=48, classes=30), np.random.default_rng(seed)
    near = rows[:300].with_features(rows.features[:300] + random.normal(0, 0.1, (300, 48)))
    for number, some in enumerate([rows[:3000], rows[3000:], near, rows[np.full(2000, 500)]]):
        data.write_embeddings(tmp_path / f"in/{number}.parquet", some)
    shares = audit_partitions({"all": data.discover(tmp_path / "in").embeddings.files}, {"all": Columns()})
    members = members_of(DuplicateSearch(str(tmp_path / "work"), serially, cell_rows=500).links(shares))
    group = dict(members[["key", "group"]].tolist())
    assert sum(group.get(6000 + row) == row for row in range(300)) >= 291
    assert {group[key] for key in range(6300, 8300)} == {500}
    assert len(group) <= 600 + 2001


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
