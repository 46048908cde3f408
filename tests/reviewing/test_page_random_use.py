"""Whatever a user does, the export ends up as the page shows it."""

import contextlib
import random

from tests.support import folders
from tests.support.review_page import exported_decisions, saves_failing, saves_held

KEYS = [*"kkkrrrrlcuuugamt", *["Space", "Enter", "Escape", "Escape", "Shift+ArrowRight", "ArrowUp", "ArrowLeft"]]
KEYS += ["ArrowRight", "ArrowDown"] * 2
# The middle of a random button, card or tick box that a mouse could reach.
TARGET = """(chance) => {
  const middles = [...document.querySelectorAll("button, .card, .card input")].flatMap((one) => {
    const { left, top, width, height } = one.getBoundingClientRect(), middle = [left + width / 2, top + height / 2];
    return width && one.contains(document.elementFromPoint(...middle)) ? [middle] : [];
  });
  return middles[Math.floor(chance * middles.length)] ?? [0, 0];
}"""


def act(tab, chance):
    kind = chance.random()
    if tab["#question"].is_visible() and kind < 0.8:
        tab.press("Enter")
    elif kind < 0.66:
        tab.press(chance.choice(KEYS))
    elif kind < 0.9:
        tab.page.mouse.click(*tab.page.evaluate(TARGET, chance.random()), click_count=chance.choice([1, 1, 1, 2]))
    elif kind < 0.93:
        tab.page.mouse.wheel(0, chance.uniform(-800, 800))
    elif kind < 0.97:
        view = chance.choice(["", "&kind=duplicate", "&kind=clean", "&decision=none"])
        tab.page.evaluate("(view) => { location.hash = `part=audit${view}` }", view)
    else:
        tab.page.reload()


def test_500_random_keys_clicks_and_reloads(tab, folder):
    chance = random.Random(0)
    for saves in [
        contextlib.nullcontext,
        contextlib.nullcontext,
        saves_held,
        contextlib.nullcontext,
        saves_failing,
    ] * 5:
        with saves():
            for _ in range(20):
                act(tab, chance)
                if saves is contextlib.nullcontext and not tab["#question"].is_visible():
                    tab.page.wait_for_timeout(chance.choice([0, 30]))
    assert tab.cancel_questions().saved().decisions.items() <= exported_decisions(folder).items()
    tab.page.evaluate("location.hash = 'part=audit'")
    shown = tab.saved().scroll_to_the_end().decisions
    assert (len(tab.ids), len(list((folder / "decisions").iterdir())) > 30) == (113, True)
    assert shown == exported_decisions(folder)
    clean = tab["#grid .card:not(.flagged)"].evaluate_all("cards => cards.map(({ image }) => image.id)")
    assert folders.kept(folder) == {id_ for id_ in [*clean, *shown] if shown.get(id_) != "removed"}
