import http.client
import json
import shutil
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest
from playwright.sync_api import expect

import gric_ray
from gric_ray import Settings
from tests.support import data, processes

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def folder(audited, tmp_path):
    return shutil.copytree(audited.folder, tmp_path / "out[*]")


@pytest.fixture
def server(folder):
    with gric_ray.review(folder) as running:
        yield running


@pytest.fixture
def page(browser, server):
    context, trouble = browser.new_context(viewport={"width": 1280, "height": 800}), []
    opened = context.new_page()
    opened.on("request", lambda request: request.url.startswith(server.url[:17]) or trouble.append(request.url))
    for event in ("dialog", "pageerror"):
        opened.on(event, lambda what: trouble.append(what))
    opened.goto(server.url)
    expect(opened.locator("#grid .card")).to_have_count(60)
    yield opened
    context.close()
    assert trouble == []


def ask(url, route, body=None, headers=None, **query):
    """The status, and the JSON or bytes."""
    address = urlsplit(url)
    connection = http.client.HTTPConnection(address.netloc)
    target = f"{route}?{address.query}&{urlencode({'part': 'audit'} | query)}"
    headers = {"Content-Type": "application/json"} | (headers or {})
    connection.request("GET" if body is None else "POST", target, body and json.dumps(body), headers)
    answer = connection.getresponse()
    return answer.status, json.load(answer) if answer.getheader("Content-Type") == "application/json" else answer.read()


def decisions(folder):
    rows = [row for kept in (False, True) for row in gric_ray.export(folder, kept=kept).to_pylist()]
    return {row["id"]: (row["decision"], row["label"]) for row in rows if row.get("decision")}


def test_a_review_by_mouse(page, folder):
    cards = page.locator("#grid .card")
    expect(cards.filter(has_text=data.MARKUP)).to_have_count(3)
    page.get_by_label("Finding").select_option("wrong_label")
    cards.filter(has_text="misfiled").click()
    expect(page.locator("#detail-reason")).to_have_text("looks like blue, not green")
    expect(page.locator("#beside .card").first).to_contain_text("blue/")
    page.locator("#detail").get_by_role("button", name="Relabel").click()
    page.locator("#relabelling").get_by_role("button", name="Relabel").click()
    page.locator("#detail").get_by_role("button", name="Close").click()
    expect(cards.filter(has_text="misfiled")).to_contain_text("→ blue")

    page.get_by_label("Finding").select_option("duplicate")
    expect(cards).to_have_count(7)
    twin = cards.filter(has_text="train: red/twin.png")
    twin.hover()
    twin.get_by_role("checkbox").click()
    page.get_by_role("button", name="Select group").click()
    expect(page.locator("#target")).to_have_text("3 images selected")
    page.locator("footer").get_by_role("button", name="Remove").click()
    expect(page.locator("#grid [data-decision=remove]")).to_have_count(3)
    page.locator("footer").get_by_role("button", name="Undo").click()
    expect(page.locator("#grid [data-decision=remove]")).to_have_count(0)
    twin.hover()
    twin.get_by_role("button", name="Keep").click()
    expect(page.locator("#standing")).to_have_text("1 of 4 flags decided · 0 of the last 1 were right")
    assert decisions(folder) == {"green/misfiled.png": ("relabel", "blue"), "red/twin.png": ("keep", "red")}

    page.get_by_label("Search", exact=True).fill("'; DROP %")
    page.get_by_label("Search", exact=True).press("Enter")
    page.get_by_role("button", name="Show all").click()
    expect(cards).to_have_count(60)
    cards.last.scroll_into_view_if_needed()
    expect(cards).to_have_count(113)
    assert len(set(cards.locator("b").all_text_contents())) == 113


def test_a_review_by_keyboard_alone(page, folder):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    names = [text.partition(": ")[2] for text in page.locator("#grid b").all_text_contents()]
    press("r", "k", "Shift+ArrowRight", "r", "ArrowRight", "k", "u", "l")
    page.keyboard.type("new class\n")
    expect(page.locator("#grid [data-decision=relabel]")).to_have_count(1)
    found = decisions(folder)
    assert [found.pop(name)[0] for name in names[:4]] == ["remove", "keep", "remove", "remove"]
    assert list(found.values()) == [("relabel", "new class")]

    press("t")
    expect(page.locator("#below .card")).to_have_count(8)
    press("Home")
    expect(page.locator("#threshold-text")).to_contain_text("1 image with a score")
    press("Escape", "Enter")
    expect(page.locator("#detail")).to_be_visible()
    shown = page.locator("#detail-id").inner_text()
    press("m")
    expect(page.locator("#count")).to_have_text(f"Most like {shown}")
    expect(page.locator("#grid .card").first).to_contain_text(shown)
    press("Escape", "/")
    page.keyboard.type("TWIN\n")
    expect(page.locator("#grid .card")).to_have_count(1)


def test_two_tabs_agree_and_a_decision_that_is_not_stored_is_not_shown(page, server, folder):
    other = page.context.new_page()
    other.goto(server.url.partition("?")[0])
    expect(other.locator("#grid .card")).to_have_count(60)
    other.keyboard.press("r")
    expect(other.locator("#grid [data-decision=remove]")).to_have_count(1)
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.locator("#grid [data-decision=remove]")).to_have_count(1)

    (folder / "run.json").rename(folder / "away")
    page.keyboard.press("k")
    expect(page.locator("#toast")).to_contain_text("Not saved. A job is writing this folder.")
    expect(page.locator("#grid [data-decision=keep]")).to_have_count(0)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_decisions_outlive_a_killed_server_and_a_rerun_and_then_teach(audited, folder, settings, tmp_path):
    said = [{"set": "train", "id": f"red/{data.MARKUP}0.png", "decision": "keep"}]
    said += [{"set": "train", "id": name, "decision": "remove"} for name in ("blue/020.png", "red/twin.png")]
    with processes.started([*processes.GRIC_RAY, "review", folder]) as process:
        url = process.stdout.readline().split()[-1]
        assert ask(url, "/api/decisions", said)[0] == 200
        process.kill()
    with gric_ray.review(folder) as server:
        sets = {name: record["source"] for name, record in audited.run["audits"].items()}
        taught = gric_ray.audit(sets, out=folder, settings=replace(settings, decisions=folder))
        assert [row["id"] for row in ask(server.url, "/api/images", decision="keep")[1]["images"]] == [said[0]["id"]]
    assert "3 decisions give 1 removed and 1 kept examples." in taught.run["notes"]
    before, after = (data.by_id(result.findings("train"), "stray_score") for result in (audited, taught))
    assert after[f"red/{data.MARKUP}1.png"] < before[f"red/{data.MARKUP}1.png"] - 0.5
    trusted = gric_ray.run(folder / "audit/set=train", out=tmp_path / "fit", settings=settings).scores("id")["id"]
    assert [row["id"] in trusted.to_pylist() for row in said] == [True, False, False]


def test_only_the_holder_of_the_token_is_served_and_only_what_the_result_lists(server, audited):
    url, image = server.url, {"set": "train", "id": "red/000.png"}
    assert urlsplit(url).hostname == "127.0.0.1"
    status, jpeg = ask(url, "/picture", **image)
    assert (status, jpeg[:2]) == (200, b"\xff\xd8")
    for route in ("/", "/page/main.js", "/api/images", "/picture"):
        assert [ask(bad, route, **image)[0] for bad in (url.partition("?")[0], f"{url}x")] == [403, 403]
    assert ask(url, "/api/images", headers={"Host": "example.org"})[0] == 400
    assert ask(url, "/api/decisions", [image | {"decision": "keep"}], {"Origin": "http://127.0.0.1:1"})[0] == 403
    unlisted = Path(audited.run["audits"]["test"]["source"], "red/100.png")
    for name in ("../test/red/100.png", str(unlisted), "blue/broken.png"):
        assert ask(url, "/picture", set="train", id=name)[0] == 404
    bad = [
        [image | {"decision": "burn"}],
        [image | {"decision": "relabel"}],
        [image | {"id": "x", "decision": "keep"}],
        {"a": 1},
    ]
    assert [ask(url, "/api/decisions", body)[0] for body in bad] == [400] * 4
    assert [ask(url, "/api/images", **{key: '"; --'})[0] for key in ("kind", "set", "column.x", "label")] == [
        400
    ] * 3 + [200]


def test_scores_are_reviewed_beside_their_trusted_images_in_any_folder(reference, images, s3, tmp_path):
    shard = data.write_tar(tmp_path / "new.tar.gz", data.strays(24))
    listed = tmp_path / "list.csv"
    listed.write_text("path,camera\n" + "".join(f"{images}/new/{n:03}.png,c{n % 3}\n" for n in range(24)))
    sets = {"tar": shard, "listed": listed, "stored": f"{reference.folder}/embeddings/set=new"}
    result = gric_ray.score(reference.folder, sets, out="s3://bucket/review", settings=Settings(keep_columns="camera"))
    with gric_ray.review(result.folder) as server:

        def get(route, **query):
            status, answer = ask(server.url, route, part="scores", **query)
            assert status == 200, answer
            return answer

        for name in sets:
            worst = get("/api/images", set=name)["images"][0]
            assert worst["id"] == result.scores(name)["id"][0].as_py()
            assert get("/picture", set=name, id=worst["id"])[:2] == b"\xff\xd8"
        beside = get("/api/beside", set="stored", id=worst["id"])
        assert (beside["title"], len(beside["images"])) == ("Nearest trusted images", 8)
        assert ask(server.url, "/picture", part="trusted", set="id", id=beside["images"][0]["id"])[0] == 200
        assert get("/api/choices")["columns"] == [["camera", ["c0", "c1", "c2"]]]
        assert get("/api/progress", **{"column.camera": "c1"})["images"] == 8
        assert len(get("/api/images", text="a lemon")["images"]) == 72
