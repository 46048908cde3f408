// Turns keys and clicks into commands. What a key means is settled when its turn comes, after the commands before it.

import { actions } from "./actions.js";
import { address } from "./address.js";
import { run } from "./commands.js";
import { cursor } from "./cursor.js";
import { byId } from "./elements.js";

const ON_IMAGE = { k: "keep", r: "remove", l: "relabel", c: "undecide", u: "undo", m: "like", escape: "escape" };
const IN_TREND = { "?": "help", f: "filters" };
const IN_GRID = {
  ...ON_IMAGE, ...IN_TREND, " ": "toggle", enter: "open", a: "all", g: "group", t: "threshold", "/": "search", "[": "previousDay", "]": "nextDay",
};

function keysNow() {
  if (address.top) return address.top.id === "detail" ? ON_IMAGE : { escape: "escape" };
  return address.query.view ? IN_TREND : IN_GRID;
}

// Whether the focused element has its own use for a key. A list does not get letters, which would change a filter.
function usesKey(target, key) {
  if (target.matches("input:not([type=checkbox])")) return key !== "escape";
  if (target.matches("select")) return key === " " || (key.length > 1 && key !== "escape");
  return target.matches("button, a") && [" ", "enter"].includes(key);
}

function onKey(event) {
  const { target, shiftKey } = event, typed = event.key.toLowerCase(), hasControl = event.ctrlKey || event.metaKey;
  if (event.repeat && typed === "enter") return event.preventDefault();
  if (byId("question").open || usesKey(target, typed)) return;
  if ((hasControl || event.altKey) && !(hasControl && typed === "z")) return;
  const key = hasControl ? "u" : typed, isArrow = key.startsWith("arrow");
  if (target.closest("#filters")) {
    event.preventDefault();
    if (key === "escape" || key in keysNow()) cursor.focus();
    if (key === "escape") return;
  }
  if (isArrow ? !("k" in keysNow()) : !(key in keysNow() || (address.top && key in IN_GRID))) return;
  event.preventDefault();
  if (event.repeat && !isArrow) return;  // a key that is held down decides once
  run(() => (isArrow ? "k" in keysNow() && actions.arrow(key, shiftKey) : actions[keysNow()[key]]?.()));
}

function onCard(card, { target, shiftKey, ctrlKey, metaKey }) {
  if (card.closest("#beside")) return actions.openNeighbour(card.image);
  if (!card.isConnected || !card.closest("#grid")) return;
  if (shiftKey) return cursor.extendTo(Number(card.id.slice("image-".length)));
  cursor.moveTo([card.image], { scrolls: false });
  if (target.matches("input") || ctrlKey || metaKey || cursor.selection.length) cursor.toggle();
  else address.open({ id: "detail" });
}

function onClick(event) {
  const { target } = event, button = target.closest("button"), card = target.closest(".card");
  if (card && target.matches("input")) event.preventDefault();  // the selection sets the tick
  if (event.detail > 1 && (card || button) && !button?.hasAttribute("data-repeats")) {  // the second half of a double click
    event.preventDefault();
    return event.stopPropagation();
  }
  if (button?.dataset.do) {
    const image = button.closest(".card, .group")?.image;
    run(() => {
      if (card) cursor.moveTo([image], { scrolls: false });
      return actions[button.dataset.do](image);
    });
  } else if (card && !button) setTimeout(run, 0, () => onCard(card, event));  // once the browser has reset the tick
  if (event.detail && (card || button)) cursor.focus();  // or else Space and Enter would press the button again
}

export function listenToInput() {
  addEventListener("keydown", onKey);
  addEventListener("click", onClick, { capture: true });
  byId("cancel").onclick = () => byId("question").close();
}
