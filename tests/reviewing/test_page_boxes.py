import shutil

import pytest
from playwright.sync_api import expect

import gric_ray
from tests.support import data, detection
from tests.support.detection import BoxReviewer, boxes_in


@pytest.fixture
def out(box_audit, tmp_path):
    return shutil.copytree(box_audit.folder, tmp_path / "out")


@pytest.fixture
def page(browser, out):
    trouble = []
    with gric_ray.review(out) as server, browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.on("weberror", lambda what: trouble.append(what.error.stack))
        context.on("dialog", trouble.append)
        (page := context.new_page()).goto(server.url)
        expect(page.locator("#standing")).to_have_text("0 of 7 suspects decided")
        yield page
    assert trouble == []


def exported(out):
    gric_ray.export(out, copy_to=out.parent / "copy", format="same")
    return {id_[-7:-4]: some for id_, some in boxes_in(out.parent / "copy").items()}


def show(page, fault, number):
    page.select_option("[name=fault]", fault)
    expect(page.locator("#where")).to_have_text(f"images/{number}.png")


def drag(page, start, by):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(start[0] + by[0], start[1] + by[1], steps=3)
    page.mouse.up()


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_quick_keys_mend_every_suspect_and_undo_goes_back(page, out):
    page.keyboard.type("aaaaaar")
    expect(page.locator("#standing")).to_contain_text("7 of 7")
    page.keyboard.type("u")
    expect(page.locator("#standing")).to_have_text("6 of 7 suspects decided")
    page.keyboard.type("a")
    expect(page.locator("#standing")).to_contain_text("7 of 7")
    page.reload()
    expect(page.locator(".suspect.decided")).to_have_count(7)
    for stem, boxes in exported(out).items():
        assert sorted(label for label, _ in boxes) == sorted(
            detection.NAMES[n] for n, _ in detection.squares(int(stem))[1]
        )


def test_a_box_is_dragged_resized_relabelled_and_drawn(page, out):
    show(page, "wrong_label", "001")
    left, top, right, bottom = detection.squares(1)[1][0][1]
    scale = page.locator("#photo").bounding_box()["width"] / detection.WIDTH
    assert page.locator("#photo").bounding_box()["height"] > page.locator("#canvas").bounding_box()["height"]
    drag(page, centre(page.locator(".grip")), (-3 * scale, -2 * scale))
    expect(page.locator("#advice")).to_have_text("Moved")
    drag(page, centre(page.locator('[data-edges="2 3"]')), (-10 * scale, -5 * scale))
    page.keyboard.press("l")
    page.fill("#new-label", data.MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("#advice")).to_have_text(f"Moved. Now {data.MARKUP}")
    page.keyboard.type("zn")
    expect(page.locator("#advice")).to_have_text("Drag around the object.")
    photo = page.locator("#photo").bounding_box()
    drag(
        page,
        (photo["x"] + 0.1 * photo["width"], photo["y"] + 0.1 * photo["height"]),
        (photo["width"] / 5, photo["height"] / 4),
    )
    expect(page.locator("#title")).to_contain_text("New box")
    page.keyboard.press("1")
    commonest = BoxReviewer(out).get("overview")["classes"][0]
    expect(page.locator("#advice")).to_have_text(f"Added as {commonest}")
    first, _, drawn = exported(out)["001"]
    assert (first, drawn) == ((data.MARKUP, (left - 3, top - 2, right - 13, bottom - 7)), (commonest, (20, 16, 60, 56)))


def test_a_click_selects_another_box_and_a_failed_save_is_said(page, out):
    show(page, "missing", "000")
    page.keyboard.press("z")
    expect(page.locator("#zoom")).to_have_attribute("aria-pressed", "true")
    page.mouse.click(*centre(page.locator(".plain .outline")))
    expect(page.locator("#title")).to_contain_text("Box 1")
    page.route("**/api/boxes/decisions*", lambda route: route.abort(), times=1)
    page.keyboard.press("r")
    expect(page.locator("#problem")).to_contain_text("That was not carried out")
    page.keyboard.press("r")
    expect(page.locator("#advice")).to_have_text("Removed")
    assert exported(out)["000"] == []
    page.click("#to-images")
    expect(page.locator("#count")).to_contain_text("48 images")
    page.click("#to-boxes")
    expect(page.locator(".suspect")).to_have_count(7)


@pytest.mark.parametrize(
    ("decision", "more"),
    [
        ("add", {"label": "a", "corners": [0, 0, 1, 1]}),
        ("change", {}),
        ("change", {"corners": [2, 2, 3, 3]}),
        ("change", {"corners": [0, 0, "1"]}),
        ("change", {"label": "two\nlines"}),
        ("delete", {}),
        ("remove", {"key": "box-unknown"}),
        ("remove", {"id": "../data.yaml"}),
    ],
)
def test_a_decision_that_makes_no_sense_is_refused(out, decision, more):
    reviewer = BoxReviewer(out)
    assert reviewer.post(reviewer.get("suspects")["suspects"][0], decision, **more).status_code == 400
    assert not (out / "box_decisions").exists()


def test_decisions_outlive_a_new_audit_and_a_move_but_not_a_new_image(in_process, box_settings, tmp_path):
    source = data.write_folder(tmp_path / "a/data", detection.files_of("yolo", detection.with_faults(30)))
    reviewer = BoxReviewer(detection.audit(source, tmp_path / "a/out", box_settings).folder)
    for fault in ("missing", "doubled", "empty"):
        reviewer.decide(reviewer.get("suspects", fault=fault)["suspects"][0], "accept")
    (tmp_path / "a").rename(tmp_path / "b")
    (tmp_path / "b/data/images/006.png").write_bytes(detection.squares(99)[0])
    detection.audit(tmp_path / "b/data", tmp_path / "b/out", box_settings, seed=1)
    decided = BoxReviewer(tmp_path / "b/out").get("suspects", state="decided")["suspects"]
    assert sorted(fault for one in decided for fault in one["faults"]) == ["doubled", "missing"]
