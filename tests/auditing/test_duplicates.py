import io

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

from gric_ray.auditing.duplicate_groups import choose_best_copies, members_of
from gric_ray.auditing.duplicate_pairs import LINK, SAME_SCENE, links_among
from gric_ray.auditing.image_comparison import compare, signatures
from gric_ray.data.decoding.image_stats import STATS_COLUMN, measure
from gric_ray.data.rows import Batch, l2_normalise
from gric_ray.data.sources.columns import Columns
from gric_ray.engine.stages.duplicate_search import DuplicateSearch
from gric_ray.engine.stages.partitions import audit_partitions
from gric_ray.io.parallel import serially
from tests.support import data

SIZE = (200, 150)


def with_text(image):
    ImageDraw.Draw(image := image.copy()).text((20, 100), "LT AXILLA", "white", ImageFont.load_default(14))
    return image


def with_marks(image):
    ImageDraw.Draw(image := image.copy()).line([(60, 40), (120, 70), (90, 30), (90, 90)], "white", 2)
    return image


def view(world, left=30, top=20):
    return world.crop((left, top, left + SIZE[0], top + SIZE[1]))


COPIES = {
    "re-saved": lambda world: Image.open(io.BytesIO(data.encoded(view(world), "JPEG", quality=40))),
    "resized": lambda world: view(world).resize((90, 90)),
    "cropped": lambda world: view(world).crop((14, 3, 190, 140)),
    "cropped to a square": lambda world: view(world).crop((25, 0, 175, 150)),
    "cropped with a shift": lambda world: view(world, 54, 5),
    "mirrored": lambda world: ImageOps.mirror(view(world)),
    "turned": lambda world: view(world).rotate(90, expand=True),
    "tilted": lambda world: view(world).rotate(2, Image.Resampling.BICUBIC),
    "brightened": lambda world: ImageEnhance.Brightness(view(world)).enhance(1.2),
    "with text": lambda world: with_text(view(world)),
    "shifted, with marks": lambda world: with_marks(view(world, 22, 26)),
}
OTHER_SHOTS = {
    "from a moved camera": lambda world: view(world.rotate(4, Image.Resampling.BICUBIC), 45, 25),
    "a moment later": lambda world: Image.blend(view(world), data.scene(99, size=SIZE), 0.3),
}


def world_of(seed):
    return data.scene(seed, size=(260, 190))


def scores_of(images, labels=None):
    """Link images whose embeddings make each the neighbour of the next. Returns {(a, b): score}."""
    stats = pa.table({STATS_COLUMN: [measure(image, image.size, b"%d" % n) for n, image in enumerate(images)]})
    steps = np.arange(len(images))
    vectors = np.column_stack([np.cos(steps / 40), np.sin(steps / 40)]).astype(np.float32)
    rows = Batch(steps, np.array(labels or [""] * len(images), object), vectors, stats)
    return {(a, b): score for a, b, score in links_among(rows, are_embeddings=True).tolist()}


def others(count=9):
    return [view(world_of(50 + n)) for n in range(count)]


@pytest.mark.parametrize("seed", range(2))
def test_copies_and_other_shots_are_told_apart_either_way_round(seed):
    world, unrelated, found = world_of(seed), others(), {}
    for name, change in (COPIES | OTHER_SHOTS).items():
        scores = scores_of([view(world), change(world)][:: 1 - 2 * seed] + unrelated)
        found[name] = {pair: "shot" if score == SAME_SCENE else "copy" for pair, score in scores.items()}
    assert found == {name: {(0, 1): "copy" if name in COPIES else "shot"} for name in found}


def test_a_third_copy_among_the_distant_neighbours_does_not_hide_a_pair():
    world = world_of(0)
    scores = scores_of([view(world), with_text(view(world)), *others(7), ImageOps.mirror(view(world))])
    assert scores[0, 1] > SAME_SCENE


def test_flat_pictures_match_nothing():
    assert compare(np.zeros((2, 48, 48), np.uint8), np.array([[0, 1]]))["correlation"] == 0


def test_letters_that_differ_by_one_stroke_are_neither_copies_nor_one_scene():
    def letter(text):
        ImageDraw.Draw(image := Image.new("RGB", (128, 128), "white")).text(
            (64, 64), text, "black", ImageFont.load_default(110), "mm", stroke_width=3
        )
        return image

    assert scores_of([letter(text) for text in "EFPRCGOQXKMH"]) == {}


def test_what_a_whole_class_shares_is_no_scene_but_a_long_pan_is_one():
    bench = view(world_of(0))
    products = [Image.blend(bench, image, 0.3) for image in others(32)]
    assert scores_of(products, ["part"] * 32) == {}
    turning = [view(world_of(0).rotate(1.5 * n, Image.Resampling.BICUBIC), 10 + 3 * n) for n in range(14)]
    links = np.array([(*pair, score) for pair, score in scores_of(turning).items()], LINK)
    assert members_of(links)["scene"].tolist() == [0] * 14


def test_signatures_ignore_turns_mirrors_and_contrast():
    image = np.random.default_rng(0).uniform(0, 255, (48, 48))
    vectors = l2_normalise(signatures(np.array([image, image.T, image[::-1], np.rot90(image), image / 2 + 40])))
    np.testing.assert_allclose(vectors @ vectors[0], 1, atol=1e-5)


def test_a_chain_of_small_steps_is_one_scene_but_not_one_duplicate_group_unless_the_files_are_equal():
    def sizes(score):
        members = members_of(np.array([(n, n + 1, score) for n in range(39)], LINK))
        return [np.unique(members[name], return_counts=True)[1].tolist() for name in ("group", "scene")]

    assert [sizes(0.95), sizes(1), sizes(SAME_SCENE)] == [[[5] * 8, [40]], [[40], [40]], [[1] * 40, [40]]]


@pytest.mark.parametrize("seed", range(5))
def test_every_duplicate_group_lies_within_one_scene_and_no_link_leaves_a_scene(seed):
    random = np.random.default_rng(seed)
    pairs = [random.choice(80, 2, replace=False) for _ in range(60)]
    links = np.array([(*pair, random.choice([SAME_SCENE, 0.9, 1])) for pair in pairs], LINK)
    members = members_of(links)
    scene = dict(members[["key", "scene"]].tolist())
    assert all(scene[a] == scene[b] for a, b in pairs)
    assert [scene[key] for key in members["group"]] == members["scene"].tolist()


def test_shots_leak_without_being_duplicates_and_a_removed_copy_is_in_no_label_conflict():
    members = members_of(np.array([(0, 1, 1), (1, 2, SAME_SCENE), (3, 4, 1), (5, 6, 1)], LINK))
    columns = {name: members[name] for name in members.dtype.names} | {
        "set": ["train", "train", "test", *["train"] * 4],
        "id": list("abcdefg"),
        "label": list("xxyxyxy"),
        "is_removed": [False] * 6 + [True],
    }
    found = choose_best_copies(pa.table(columns | {name: [0] * 7 for name in ("faults", "pixels", "bytes")}))
    flagged = {
        name: np.flatnonzero(found[name]).tolist()
        for name in ("is_duplicate", "is_same_scene", "is_leak", "is_label_conflict")
    }
    assert list(flagged.values()) == [[1, 4, 6], [0, 1, 2], [0, 1, 2], [3, 4]]
    assert found["duplicate_group"].is_null().to_pylist() == [False, False, True, *[False] * 4]
    assert found["scene_group"].null_count == 0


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
