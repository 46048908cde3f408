// Owns what a key acts on: the cursor in the grid, the selection, and the keyboard's focus.

import { address } from "./address.js";
import { nameOf } from "./cards.js";
import { byId, counted } from "./elements.js";
import { grid } from "./grid.js";
import { keyOf } from "./saves.js";

const MIN_PIXELS_IN_VIEW = 60;

function isInView(card) {
  const { top, bottom } = card.getBoundingClientRect(), [header, footer] = ["header", "footer"].map((tag) => document.querySelector(tag).getBoundingClientRect());
  return Math.min(bottom, footer.top) - Math.max(top, header.bottom) >= MIN_PIXELS_IN_VIEW;
}

class Cursor {
  at = 0;
  #selected = new Map();

  start(onMoved) { this.onMoved = onMoved; }

  get image() { return grid.cards[this.at]?.image; }
  get selection() { return [...this.#selected.values()]; }
  get isInView() { return Boolean(this.image) && isInView(grid.cards[this.at]); }

  reset() {
    this.at = 0;
    this.select([]);
  }

  focus() {
    if (!address.top || address.top.id === "detail") byId(address.top ? "detail" : "grid").focus({ preventScroll: true });
  }

  move(place, { scrolls = true } = {}) {
    this.at = Math.max(0, Math.min(place, grid.cards.length - 1));
    if (scrolls) grid.cards[this.at]?.scrollIntoView({ block: "nearest" });
    this.draw();
  }

  // Moves to the first of these images that is in the grid, and returns whether there is one.
  moveTo(images, options) {
    const keys = new Set(images.map(keyOf)), place = grid.images.findIndex((image) => keys.has(keyOf(image)));
    if (place >= 0) this.move(place, options);
    return place >= 0;
  }

  moveIntoView() {
    const place = grid.cards.findIndex(isInView);
    this.move(place < 0 ? this.at : place);
  }

  // The place of the nearest card in the row below (1) or above (-1).
  placeInRow(direction) {
    const boxOf = (place) => grid.cards[place].getBoundingClientRect();
    if (!this.image) return 0;
    const own = boxOf(this.at), distance = (place) => Math.abs(boxOf(place).left - own.left);
    let best = this.at;
    for (let place = this.at + direction; grid.cards[place]; place += direction) {
      if (boxOf(place).top === own.top) continue;
      if (best !== this.at && boxOf(place).top !== boxOf(best).top) break;
      if (best === this.at || distance(place) < distance(best)) best = place;
    }
    return best;
  }

  select(images) {
    this.#selected = new Map(images.map((image) => [keyOf(image), image]));
    this.draw();
  }

  toggle() {
    if (!this.#selected.delete(keyOf(this.image))) this.#selected.set(keyOf(this.image), this.image);
    this.draw();
  }

  // Moves, and selects every image on the way.
  extendTo(place) {
    const from = this.at;
    this.move(place);
    this.select([...this.selection, ...grid.images.slice(Math.min(from, this.at), Math.max(from, this.at) + 1)]);
  }

  draw() {
    const count = this.#selected.size;
    grid.cards.forEach((card, place) => {
      const isSelected = count > 0 && this.#selected.has(keyOf(card.image));
      card.classList.toggle("current", place === this.at);
      if (card.ariaSelected !== String(isSelected)) card.ariaSelected = card.querySelector("input").checked = isSelected;
    });
    byId("grid").setAttribute("aria-activedescendant", grid.cards[this.at]?.id ?? "");
    byId("target").textContent = count ? `${counted(count, "image")} selected` : this.image ? nameOf(this.image) : "";
    byId("target").classList.toggle("many", count > 0);
    byId("clear").hidden = !count;
    this.onMoved();
  }
}

export const cursor = new Cursor();
