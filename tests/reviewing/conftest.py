import contextlib
import shutil

import pytest

import gric_ray
from gric_ray import Settings
from gric_ray.data.rows import Batch
from tests.support import data, folders
from tests.support.review_page import Tab


@pytest.fixture
def folder(audited, tmp_path):
    return shutil.copytree(audited.folder, tmp_path / "out[*]")


@pytest.fixture(scope="session")
def _day_with_faint_strays(local_ray, tmp_path_factory):
    root, normal = tmp_path_factory.mktemp("faint"), data.blobs(357, 1, d=32)
    features, ids = normal.features.copy(), [f"{'stray' if n < 60 else 'normal'}-{n}" for n in range(357)]
    features[:60, 0] += 5
    trusted = data.write_embeddings(root / "trusted.parquet", data.blobs(400, d=32))
    day = data.write_embeddings(root / "day.parquet", Batch.of(features, normal.labels, ids))
    with folders.without_charts():
        return gric_ray.run(trusted, score={"day": day}, out=root / "out").folder


@pytest.fixture
def scored(_day_with_faint_strays, tmp_path):
    """357 stored embeddings, of which 60 are strays of one kind. The detector misses many of those."""
    return shutil.copytree(_day_with_faint_strays, tmp_path / "scored")


@pytest.fixture(scope="session")
def _three_days(reference, tmp_path_factory):
    root = tmp_path_factory.mktemp("days")
    days = {
        "03-02": data.colours(4, 200),
        "03-09": data.colours(4, 300) | data.strays(12),
        "03-10": data.colours(5, 400),
    }
    with folders.encoding_in_process(), folders.without_charts():
        for date, pictures in days.items():
            source = data.write_folder(root / date, {f"{n:02}.png": png for n, png in enumerate(pictures.values())})
            settings = Settings(date=f"2026-{date}")
            gric_ray.score(reference.folder, {"incoming": source}, out=root / "out", settings=settings)
    return root / "out"


@pytest.fixture
def monitored(_three_days, tmp_path):
    """Three days of 12, 24 and 15 images under one set's name, with the same file names. The second is abnormal."""
    return shutil.copytree(_three_days, tmp_path / "days")


@pytest.fixture
def open_tab(browser):
    """Opens a tab on a folder's review, or on an address. Scripts may not fail, open alerts or leave this machine."""
    context, urls, trouble = browser.new_context(viewport={"width": 1280, "height": 800}), {}, []
    context.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or trouble.append(request.url))
    context.on("weberror", lambda what: trouble.append(what.error.stack))
    context.on("dialog", lambda what: what.accept() if what.type == "beforeunload" else trouble.append(what))

    def opened(target, view=""):
        if target not in urls:
            is_address = str(target).startswith("http:")
            urls[target] = target if is_address else servers.enter_context(gric_ray.review(target)).url
        (page := context.new_page()).goto(f"{urls[target]}#{view}")
        return Tab(page).idle()

    with contextlib.ExitStack() as servers, context:
        yield opened
    assert trouble == []


@pytest.fixture
def tab(open_tab, folder):
    return open_tab(folder)
