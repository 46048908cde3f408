"""Drives the review page in a browser, and holds up or fails the server's saves."""

import contextlib
import errno
import threading
from unittest import mock

from playwright.sync_api import expect

import gric_ray
from gric_ray.results.writer import FolderWriter

expect.set_options(timeout=30_000)  # for a busy machine

_IS_IDLE = """() => document.body.ariaBusy !== "true" && !document.querySelector("#state .loading")"""
_IS_IDLE_OR_ASKING = """() => document.body.ariaBusy !== "true" || document.getElementById("question").open"""
_IMAGES = "cards => cards.map(({ image }) => image.id)"


class Tab:
    """One browser tab. Images are named by their ids."""

    def __init__(self, page):
        self.page, self.cards = page, page.locator("#grid .card")

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def idle(self):
        """Wait until every key and click has been acted on, and the cards have loaded."""
        self.page.wait_for_function(_IS_IDLE, polling=10)
        return self

    def saved(self):
        self.idle().page.wait_for_function("() => !document.getElementById('saving').textContent", polling=10)
        return self.idle()

    def cancel_questions(self):
        """Cancel the open question, and any that a command still waiting for its turn will ask."""
        while True:
            self.page.wait_for_function(_IS_IDLE_OR_ASKING, polling=10)
            if not self["#question"].is_visible():
                return self
            self.press("Escape")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        return self

    def click(self, name, within="body"):
        self[within].get_by_role("button", name=name).click()
        return self

    def choose(self, label, value):
        """Choose from one of the filters' lists, which has the focus as it would after a click."""
        (box := self["#filters"].get_by_label(label, exact=True)).focus()
        box.select_option(value)
        return self.idle()

    def search(self, text):
        self.press("/").idle()["#search:focus"].fill(text)
        return self.press("Enter").idle()

    def reload(self):
        self.page.reload()
        return self.idle()

    def card(self, id_):
        return self.cards.nth(self.ids.index(id_))

    @property
    def ids(self):
        return self.cards.evaluate_all(_IMAGES)

    @property
    def current(self):
        return self["#grid .current"].evaluate_all(_IMAGES)[0]

    @property
    def decisions(self):
        """The badge of each decided card."""
        badges = self["#grid .badge"].all_text_contents()
        return {id_: badge for id_, badge in zip(self.ids, badges, strict=True) if badge}

    def scroll_to_the_end(self):
        while "That is all." not in self.idle()["#state"].inner_text():
            self.page.evaluate("scrollTo(0, document.body.scrollHeight)")
        return self


def exported_decisions(folder, **options):
    """The decisions in the exports, worded as the cards' badges are."""
    rows = [row for kept in (False, True) for row in gric_ray.export(folder, kept=kept, **options).to_pylist()]
    words = {"keep": "kept", "remove": "removed"}
    return {row["id"]: words.get(row["decision"], f"→ {row['label']}") for row in rows if row.get("decision")}


@contextlib.contextmanager
def saves_held():
    """Make a server in this process wait with its saves until the block ends."""
    released, add_decisions = threading.Event(), FolderWriter.add_decisions

    def late(*arguments):
        released.wait()
        add_decisions(*arguments)

    with mock.patch.object(FolderWriter, "add_decisions", late):
        try:
            yield
        finally:
            released.set()


def saves_failing():
    return mock.patch.object(FolderWriter, "add_decisions", side_effect=OSError(errno.EIO, "Input/output error"))
