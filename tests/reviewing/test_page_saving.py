"""No decision is lost: with slow and failing saves, reloads, two tabs and a full disk."""

import contextlib
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import processes
from tests.support.review_page import exported_decisions, saves_failing, saves_held


def test_undo_leaves_another_tabs_later_decision(tab, open_tab, folder):
    first, second = tab.ids[:2]
    tab.press("Shift+ArrowRight", "r").saved()
    other = open_tab(folder).scroll_to_the_end()  # decided images come last
    expect(other["#undo"]).to_be_disabled()
    other.card(second).hover()
    other.card(second).get_by_role("button", name="Keep").click()
    other.saved()
    tab.press("u").saved()
    expect(tab["#message"]).to_have_text(
        f"Undid the decision on {first}. A later decision from another tab stands on 1 image."
    )
    other.page.evaluate("dispatchEvent(new Event('focus'))")
    expect(other["#grid [data-decision=remove]"]).to_have_count(0)
    assert tab.decisions == other.decisions == exported_decisions(folder) == {second: "kept"}


def test_undo_outlives_a_reload_and_names_an_image_that_is_out_of_view(tab, folder):
    first, second, third = tab.ids[:3]
    tab.press("r", "k", "r").saved().reload().press("u").saved()
    assert (tab.current, exported_decisions(folder)) == (third, {first: "removed", second: "kept"})
    tab.choose("Finding", "clean").press("u")
    expect(tab["#message"]).to_have_text(f"Undid the decision on {second}. That is not in this view.")
    tab.choose("Finding", "").choose("Decision", "remove").click("Undecide", "footer").saved()
    assert exported_decisions(folder) == tab.decisions == {}


def test_slow_saves_are_shown_as_such_and_outlive_a_reload_in_order(tab, folder):
    first, second, third = tab.ids[:3]
    with saves_held():
        tab.press("r", "r", "r", "ArrowLeft", "k").idle()
        waiting = {first: "removed, saving…", second: "removed, saving…", third: "kept, saving…"}
        assert (tab.decisions, tab["#grid [data-decision=remove]"].count()) == (waiting, 0)
        assert tab.reload().decisions == waiting
        expect(tab["#saving"]).to_have_text("4 steps saving…")
    assert tab.saved().decisions == exported_decisions(folder) == {first: "removed", second: "removed", third: "kept"}
    assert tab.press("u").saved().decisions[third] == "removed"


def test_queued_decisions_outlive_closing_the_tab(tab, folder):
    ids = tab.ids[:3]
    with saves_held():
        tab.press("r", "r", "r").idle().page.goto("about:blank")
    processes.wait_until(lambda: exported_decisions(folder) == dict.fromkeys(ids, "removed"), seconds=30)


def test_after_a_failed_save_the_cursor_is_back_on_that_image(tab, folder):
    first = tab.current
    with saves_failing():
        tab.press("r")
        expect(tab["#unsaved"]).to_contain_text("Not saved. [Errno 5] Input/output error")
        assert (tab.current, tab.decisions) == (first, {first: "removed, not saved"})
        tab.press("ArrowRight", "k")
        expect(tab["#message"]).to_contain_text("Save or discard the earlier decisions first.")
        tab.reload()
        expect(tab["#saving"]).to_have_text("1 step not saved")
        assert exported_decisions(folder) == {}
    assert tab.saved().decisions == exported_decisions(folder) == {first: "removed"}  # it tries again by itself

    (folder / "run.json").rename(folder / "away")
    tab.press("k")
    expect(tab["#unsaved"]).to_contain_text("Not saved. A job is writing this folder")
    assert tab.click("Discard 1 decision").saved().decisions == {first: "removed"}


def test_a_step_whose_answer_is_lost_is_carried_out_once(tab, folder):
    first = tab.current
    tab.press("r", "r").saved()
    tab.page.route("**/api/steps?*", lambda route: (route.fetch(), route.abort()), times=1)
    tab.press("u").click("Try again", "#unsaved").saved()
    assert tab.decisions == exported_decisions(folder) == {first: "removed"}


def test_a_really_full_disk_loses_nothing(open_tab, folder, tmp_path):
    if not processes.can_mount():
        pytest.skip("this machine cannot mount a small disk")
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=8m none "$0" && cp -a "$1" "$0/out" && shift && exec "$@" review "$0/out"'
    with processes.started([*processes.OWN_MOUNTS, "sh", "-c", script, disk, folder, *processes.GRIC_RAY]) as server:
        tab, inside = open_tab(server.stdout.readline().split()[-1]), Path(f"/proc/{server.pid}/root{disk}")
        first, second = tab.ids[:2]
        tab.press("k").saved()
        with contextlib.suppress(OSError):
            (inside / "filler").write_bytes(bytes(9 << 20))
        tab.press("r")
        expect(tab["#unsaved"]).to_contain_text("no space left", ignore_case=True)
        assert tab.decisions == {first: "kept", second: "removed, not saved"}
        (inside / "filler").unlink()
        shown = tab.saved().decisions
        shutil.copytree(inside / "out/decisions", folder / "decisions", dirs_exist_ok=True)
    assert shown == exported_decisions(folder) == {first: "kept", second: "removed"}
