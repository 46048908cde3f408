"""A key or click decides on the images that the user means, and on no others."""

from playwright.sync_api import expect

import gric_ray
from tests.support import data, folders
from tests.support.review_page import exported_decisions

COPIES = {"red/000.png", "red/twin.png", "red/small.jpg"}


def test_a_review_by_mouse(tab, folder):
    expect(tab.cards.filter(has_text=data.MARKUP)).to_have_count(3)
    tab.choose("Finding", "wrong_label").card("green/misfiled.png").click()
    expect(tab["#detail-reason"]).to_have_text("looks like blue, not green")
    expect(tab["#beside .card"].first).to_contain_text("blue/")
    tab.click("Relabel", "#detail").click("Relabel", "#question").saved().click("Close", "#detail")
    assert tab.decisions == exported_decisions(folder) == {"green/misfiled.png": "→ blue"}
    expect(tab["#standing"]).to_contain_text("flags decided · you agreed with 1 of the last 1")

    tab.search("'; DROP %").click("Show all").scroll_to_the_end()
    assert len(set(tab.ids)) == len(tab.ids) == 113
    tab.page.set_viewport_size({"width": 360, "height": 700})
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_review_by_keyboard_alone(tab, folder):
    ids = tab.choose("Finding", "clean").ids
    tab.press("r", "k", "Shift+ArrowRight", "r", "ArrowRight", "k", "u", "l")
    expect(tab["#new-label"]).to_be_focused()
    tab.page.keyboard.type("green\n")
    expect(tab["#grid [data-decision=relabel]"]).to_have_count(1)
    assert exported_decisions(folder) == dict(
        zip(ids, ["removed", "kept", "removed", "removed", "→ green"], strict=False)
    )

    tab.press("t")
    expect(tab["#below .card"]).to_have_count(8)
    tab.press("Home")
    expect(tab["#threshold-text"]).to_contain_text("1 image with a score")
    tab.press("Escape", "Enter")
    expect(tab["#detail-id"]).to_have_text(ids[5])
    tab.press("m")
    expect(tab["#count"]).to_have_text(f"Most like {ids[5]}")
    assert tab.idle().ids[0] == ids[5]
    assert tab.press("Escape").idle().choose("Finding", "").search("TWIN").ids == ["red/twin.png"]


def test_a_key_just_after_selecting_many_acts_on_them_all(tab, folder):
    held = []
    tab.page.route("**/api/keys?*", lambda route: held.append(route))
    for finding, keys in (("clean", "ak"), ("duplicate", "gk")):
        count = len(exported_decisions(folder))
        with tab.choose("Finding", finding).page.expect_request("**/api/keys?*"):
            tab.press(*keys)
        tab.page.wait_for_timeout(100)
        assert (len(exported_decisions(folder)), tab["#saving"].inner_text()) == (count, "")
        held.pop().continue_()
        tab.saved()
        assert len(tab.decisions) > 1
        assert tab.decisions.items() <= exported_decisions(folder).items()


def test_the_focus_never_stays_on_a_button_or_a_filter(tab, folder):
    first = tab.choose("Finding", "clean").current
    address = tab.page.url
    tab.press("ArrowRight", "ArrowLeft").idle().click("Remove", "footer").press("Space", "Enter").saved()
    expect(tab["#detail"]).to_be_visible()
    assert exported_decisions(folder) == {first: "removed"}

    tab.press("Escape", "Escape").idle()["[name=decision]"].focus()
    tab.press("k").saved()  # which would choose "Kept" in that list
    assert (tab.page.url, list(tab.decisions.values())) == (address, ["removed", "kept"])


def test_a_double_click_or_a_cursor_out_of_view_decides_nothing_more(tab, folder):
    first = tab.choose("Finding", "clean").current
    tab["footer .remove"].dblclick()
    tab.saved().page.evaluate("scrollTo(0, 1500)")
    tab.press("r").saved()
    expect(tab["#message"]).to_contain_text("The cursor was out of view, so nothing was changed.")
    expect(tab["#grid .current"]).to_be_in_viewport()
    assert exported_decisions(folder) == {first: "removed"}


def test_copies_are_one_group_of_which_one_is_exported(tab, folder):
    def exported():
        return tab.saved() and folders.kept(folder) & COPIES

    (best,) = exported()
    tab.choose("Finding", "duplicate")
    expect(tab[".group"]).to_have_count(3)
    tab.card("red/small.jpg").get_by_role("button", name="Keep this one").click()
    assert exported() == {"red/small.jpg"}

    tab.press("u").saved().card(best).click()
    expect(tab["#beside h3"]).to_have_text(["Its copies", "Nearest images that are not flagged"])
    tab.press("r", "Escape")
    assert len(exported() - {best}) == 1

    tab.press("u").saved()
    before = folders.kept(folder)
    tab.press("a", "r").saved()
    assert folders.kept(folder) == before
    expect(tab["#message"]).to_contain_text("One copy stays in")

    tab.press("u").saved()[".group"].filter(has_text=best).get_by_role("button", name="Remove all").click()
    assert exported() == set()


def test_removing_the_copy_with_the_wrong_label_settles_a_conflict(tab, folder):
    pair = {"blue/conflict.png", "green/001.png"}
    assert not folders.kept(folder) & pair
    tab.choose("Finding", "label_conflict")
    tab.card("blue/conflict.png").click()
    tab.press("r").saved()
    assert folders.kept(folder) & pair == {"green/001.png"}


def test_shots_of_one_scene_share_a_box_and_are_decided_one_by_one(open_tab, in_process, settings, tmp_path):
    first, second = data.shots(7, data.COLOURS["red"])
    sets = {"train": data.scenes(4) | {"red/a.png": first}, "test": {"red/b.png": second}}
    sets = {name: data.write_folder(tmp_path / name, files) for name, files in sets.items()}
    folder = gric_ray.audit(sets, out=tmp_path / "out", settings=settings).folder
    tab = open_tab(folder, "part=audit&kind=leak&set=test")
    expect(tab[".group"]).to_contain_text("Copies and shots of one scene")
    assert sorted(tab.ids) == ["red/a.png", "red/b.png"]
    tab.card("red/a.png").get_by_role("button", name="Keep", exact=True).click()
    tab.saved()
    assert exported_decisions(folder) == {"red/a.png": "kept"}


def test_outside_the_duplicates_a_decision_on_a_copy_asks_about_its_group(tab, folder):
    tab.search("small").press("k").click("Keep only this copy").saved()
    assert folders.kept(folder) & COPIES == {"red/small.jpg"}
    tab.press("u").saved()
    (best,) = folders.kept(folder) & COPIES
    tab.search(best).press("r").click("Keep one copy").saved()
    assert len(folders.kept(folder) & COPIES - {best}) == 1


def test_select_all_asks_before_it_replaces_a_decision(tab, folder):
    first, *others = tab.search("onerror").ids
    tab.press("k", "a", "r")
    expect(tab["#question-text"]).to_have_text("1 of these 3 images has another decision already.")
    tab.click("Leave those as they are").saved()
    assert exported_decisions(folder) == {first: "kept"} | dict.fromkeys(others, "removed")
    tab.press("a", "r").click("Cancel").idle().press("r").click("Replace them").saved()
    assert set(exported_decisions(folder).values()) == {"removed"}


def test_relabelling_keeps_each_suggestion_and_makes_no_class_by_accident(open_tab, scored):
    tab = open_tab(scored, "part=scores&set=day&name=stray-1")
    suggested = tab.cards.evaluate_all("cards => cards.map(({ image }) => [image.id, `→ ${image.suggested_label}`])")
    tab.press("a", "l").click("Give each its own suggestion").saved()
    assert (tab.decisions, len(set(tab.decisions.values())) > 1) == (dict(suggested), True)

    for typed, answer, label in ((" C1 ", None, "c1"), ("cc2", "Use “c2”", "c2"), ("teal", "Make", "teal")):
        id_ = tab.current
        tab.press("l")["#new-label"].fill(typed)
        tab.press("Enter")
        if answer:
            expect(tab["#question-text"]).to_have_text(f"There is no class “{typed}”.")
            tab.click(answer, "#question")
        assert tab.saved().decisions[id_] == f"→ {label}"


def test_the_threshold_selects_within_the_finding_and_only_what_is_shown(tab, folder):
    strays = set(tab.choose("Finding", "stray").ids)
    tab.press("t")
    expect(tab["#threshold-text"]).to_contain_text(f"{len(strays)} images with a score")
    tab.press("End")
    expect(tab["#below .card"]).to_have_count(0)
    tab.click("Select all above the line").idle().scroll_to_the_end()
    assert set(tab.ids) == strays | folders.kept(folder)
    expect(tab["#target"]).to_have_text(f"{len(tab.ids)} images selected")
    expect(tab["#grid [aria-selected=true]"]).to_have_count(len(tab.ids))
