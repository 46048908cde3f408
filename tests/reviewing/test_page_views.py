"""What the page shows is true, and the user keeps their place in it."""

import re

import numpy as np
import pyarrow.parquet as pq
from playwright.sync_api import expect

from gric_ray.data.rows import l2_normalise
from gric_ray.results import similarity
from tests.support.review_page import exported_decisions

ON_SCREEN = "cards => cards.filter((card) => card.getBoundingClientRect().top < innerHeight).length"
IS_YELLOW = """async (picture) => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d");
  await picture.decode();
  pen.drawImage(picture, 0, 0, 1, 1);
  return pen.getImageData(0, 0, 1, 1).data.slice(0, 2).every((level) => level > 150);
}"""


def test_decisions_reorder_only_the_cards_that_have_not_been_on_screen(open_tab, scored):
    tab = open_tab(scored, "part=scores&set=day")
    before, seen = tab.ids, tab.cards.evaluate_all(ON_SCREEN)
    expect(tab["#count"]).to_have_text("357 images, worst first")
    for id_ in before[:12]:
        tab.press("r" if id_.startswith("stray") else "k")
    expect(tab.saved()["#count"]).to_have_text("357 images, most likely next")
    expect(tab["#unseen"]).to_contain_text(re.compile(r"About \d+ strays may still be unseen"))
    assert tab.ids[:seen] == before[:seen]
    assert str(tab.ids[:60]).count("stray") > str(before[:60]).count("stray")
    assert tab.choose("Order", "score").ids[:60] == before[:60]


def test_fast_scrolling_reaches_every_image_once(open_tab, scored):
    tab = open_tab(scored, "part=scores&set=day")
    tab.press("r").saved().page.evaluate("setInterval(() => scrollTo(0, Math.random() < 0.5 ? 0 : 1e6), 10)")
    expect(tab["#state"]).to_have_text("That is all.")
    assert len(set(tab.ids)) == len(tab.ids) == 357


def test_a_monitored_folder_opens_on_its_days_and_each_leads_to_its_own_images(open_tab, monitored):
    tab = open_tab(monitored)
    expect(tab["#days tr.abnormal"]).to_contain_text(["2026-03-09"])
    expect(tab["#days td:nth-child(5)"]).to_contain_text(["normal", "ABNORMAL", "normal"])
    expect(tab["#weeks tr"].filter(has_text="Images").locator("td")).to_have_text(["Images", "39", "12"])

    tab["#days"].get_by_role("link", name="2026-03-09").click()
    expect(tab.cards).to_have_count(24)
    expect(tab["#verdict"]).to_contain_text("ABNORMAL")
    expect(tab["#grid b"].first).to_contain_text("2026-03-09: ")
    assert tab.card("12.png").locator("img").evaluate(IS_YELLOW)

    assert tab.search("12.png").press("r").saved().decisions == {"12.png": "removed"}
    tab.press("]").idle()
    expect(tab["#day-name"]).to_have_text("2026-03-10 · incoming")
    assert (tab.ids, tab.decisions, exported_decisions(monitored)) == (["12.png"], {}, {})
    assert not tab.card("12.png").locator("img").evaluate(IS_YELLOW)
    assert tab.press("[").idle().decisions == {"12.png": "removed"}


def test_the_filters_and_the_place_outlive_a_search_and_a_reload(tab):
    def place():
        return tab.idle().page.url, tab.current, tab.page.evaluate("scrollY")

    tab.choose("Finding", "clean").press(*["ArrowDown"] * 5)
    before = place()
    assert before[2] > 0
    tab.press("m")
    expect(tab["#count"]).to_have_text(f"Most like {before[1]}")
    expect(tab.idle()["#grid .flagged"]).to_have_count(0)
    tab.press("Escape")
    assert place() == before
    tab.reload()
    assert place() == before


def test_the_detail_explains_its_numbers_and_back_closes_it(open_tab, monitored):
    tab = open_tab(monitored, "part=scores&set=incoming&date=2026-03-09")
    first = tab.current
    tab.press("Enter")
    expect(tab["#detail-reason"]).to_have_text(re.compile(r"^flagged, p = [\d.]+$"))
    expect(tab["#detail-facts"]).to_contain_text(re.compile("less it is like the trusted.*normal images score"))
    expect(tab["#beside h3"]).to_have_text("Nearest trusted images")
    neighbour = tab["#beside b"].first.inner_text()
    tab["#beside .card"].first.click()
    expect(tab["#detail-id"]).to_have_text(neighbour)
    tab["#detail-picture img"].evaluate("(picture) => picture.decode()")
    tab.page.go_back()
    expect(tab["#detail-id"]).to_have_text(first)
    tab.page.go_back()
    expect(tab["#detail"]).to_be_hidden()
    expect(tab["#day-name"]).to_contain_text("2026-03-09")


def test_a_search_by_content_says_when_nothing_is_close(tab, folder, monkeypatch):
    row = pq.read_table(next((folder / "embeddings/set=test").glob("*.parquet"))).to_pylist()[0]
    image = l2_normalise(np.array([row["embedding"]]))[0]

    def text_embeddings(spec, prompts, encode):
        """Only one text describes an image. The others are unrelated to it, as a trained model's would be."""
        texts = l2_normalise(np.random.default_rng(0).normal(size=(len(prompts), len(image))))
        texts[0] = image if "this one" in prompts[0] else -image
        return texts

    monkeypatch.setattr(similarity, "text_embeddings", text_embeddings)
    assert tab.choose("Search by", "text").press("Escape").search("this one").ids[0] == row["id"]
    expect(tab["#order-note"]).to_be_empty()
    expect(tab.search("a zebra")["#order-note"]).to_contain_text("Nothing here is close to “a zebra”.")


def test_a_card_has_its_whole_name_and_its_own_reason(tab):
    expect(tab.search("onerror")["#grid .reason"]).to_have_text(["unlike the rest of the collection"] * 3)
    assert tab["#grid b"].evaluate_all("names => names.every((name) => name.scrollWidth <= name.clientWidth)")


def test_each_failed_request_can_be_tried_again(tab):
    for route, key, place, shown in (
        ("api/beside", "Enter", "#beside", "#beside .card"),
        ("api/threshold", "t", "#threshold", "#below .card"),
        ("api/keys", "a", "#message", "#grid [aria-selected=true]"),
        ("api/images", "m", "#state", "#grid .card"),
    ):
        tab.page.route(f"**/{route}?*", lambda route: route.abort(), times=1)
        tab.press(key)
        expect(tab[place]).to_contain_text("The server does not answer.")
        tab.click("Try again", place)
        expect(tab[shown].first).to_be_visible()
        tab.press("Escape").idle()


def test_a_missing_picture_can_be_tried_again_unless_the_image_has_no_file(open_tab, tab, scored):
    expect(open_tab(scored, "part=scores&set=day")["#grid .frame"].first).to_have_text("no picture was kept")

    tab.page.route("**/picture?*", lambda route: route.abort())
    expect(tab.reload()["#grid .frame"].first).to_have_text("no picture Try again")
    tab.page.unroute("**/picture?*")
    tab.click("Try again", "#grid .card:first-child")
    assert tab["#grid .card:first-child img"].evaluate("async (img) => await img.decode() ?? img.naturalWidth") > 0
