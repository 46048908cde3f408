import shutil

import numpy as np
import pytest

import gric_ray
from gric_ray.data.rows import Batch
from gric_ray.detection.detector import Lexicon
from gric_ray.reporting import similarity
from tests.support import data


@pytest.fixture(scope="module")
def result(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    strays = {f"{'long' * 30}/{name}{data.MARKUP}.png": png for name, png in data.strays(30).items()}
    odd = data.write_folder(folder / "odd", strays | {"<script>broken.png": b"<b>no"})
    out = shutil.copytree(reference.folder, folder / "out")
    return gric_ray.score(out, {"odd": odd}, out=out)


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_in_a_browser(browser, result, width):
    page, requests, trouble = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("dialog", "pageerror", "console"):
        page.on(event, lambda what: trouble.append(what))
    page.goto(f"file://{result.folder}/report.html")

    assert ([url for url in requests if not url.startswith("data:")], trouble) == ([page.url], [])
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    rows = {row.split()[0]: row.split()[1:] for row in page.locator("#overview tr").all_inner_texts()}
    assert " ".join(rows["odd"]) == "30 100.0% 0 shifted as a whole p < 0.001 about 30 strays, at least 30 30 1"
    assert (
        "These files are brighter (mean brightness 206, was 88)"
        in page.locator(".changes", has_text="odd:").inner_text()
    )
    assert "normal" in rows["id_test"]

    section, worst = page.locator("section", has_text="odd: 30 of 30 flagged"), result.scores("odd").to_pylist()[0]
    card = section.locator(".card").first
    assert card.locator(".id").inner_text() == worst["id"]
    assert f"p = {worst['p_value']:.3g}\npredicted: {worst['predicted_label']}\nnearest trusted: " in card.inner_text()
    assert card.locator("img").count() == 2
    assert [section.locator(part).count() > 0 for part in (".group img", ".histogram", ".roc")] == [True] * 3
    assert "<script>broken.png not an image" in page.locator("#failed").inner_text()
    assert page.locator("#metrics tr").count() == 5
    assert page.locator("section", has_text="most suspicious").locator(".card").count() == 12
    assert page.locator("script").count() == 0


def test_the_report_is_bounded_and_survives_the_loss_of_its_sources(local_ray, tmp_path):
    trusted = data.write_embeddings(tmp_path / "id.parquet", data.blobs(300))
    new = data.write_embeddings(tmp_path / "new.parquet", data.blobs(50_000, 1, world=1))
    page = tmp_path / "out/report.html"
    gric_ray.run(trusted, score={"new": new}, out=page.parent)
    assert page.stat().st_size < 300_000
    assert "nearest trusted: 0-" in page.read_text()
    new.unlink()
    gric_ray.report(page.parent)
    assert "The set new has no neighbours" in page.read_text()


def test_groups_are_named_by_their_nearest_words():
    axes = np.eye(8)
    flagged = Batch.of(axes[[0] * 60 + [1] * 20] + np.random.default_rng(0).normal(0, 0.05, (80, 8)))
    groups = similarity.groups(
        flagged, Lexicon(("carton", "bottle", "box", "jar"), np.vstack([axes[:2], axes[:2] / 2]))
    )
    assert [(group.words[0], group.share) for group in groups] == [("carton", 0.75), ("bottle", 0.25)]


def test_an_image_is_not_its_own_nearest_trusted_image():
    trusted = Batch.of(np.array([[1, 0], [9, 1], [0, 1]], np.float32), ids="abc")
    assert list(similarity.nearest(trusted, np.array([[1, 0], [1, 0]]), np.array([None, "a"]))) == ["a", "b"]
