// The endless grid, with its cursor and its selection.

import { byId, card, element, images, keyOf, mark } from "./cards.js";
import { ask, latest } from "./server.js";

const box = byId("grid"), fetchPage = latest((query) => ask("images", query));

export class Grid {
  rows = [];
  at = 0;
  selected = new Map();

  // `on` has act(name, image), moved() and reset().
  constructor(on) {
    this.on = on;
    this.sentinel = new IntersectionObserver(([end]) => end.isIntersecting && this.more(), { rootMargin: "1200px" });
  }

  get current() { return this.rows[this.at]; }
  get columns() { return getComputedStyle(box).gridTemplateColumns.split(" ").length; }

  show(query, showsSet) {
    Object.assign(this, { query, showsSet, rows: [], at: 0, next: {}, loading: null });
    box.replaceChildren();
    this.select([]);
    scrollTo(0, 0);
    return this.more();
  }

  more() {
    return (this.loading ??= this.next ? this.#load() : Promise.resolve());
  }

  async #load() {
    this.sentinel.disconnect();
    say("loading", this.query.text || this.query.like ? "Searching the embeddings…" : "Loading…");
    try {
      const page = await fetchPage({ ...this.query, ...this.next });
      for (const image of page.images) box.append(this.#card(image, this.rows.push(image) - 1));
      Object.assign(this, { next: page.next, loading: null });
      if (this.rows.length) say("", this.next ? "" : "That is all.");
      else say("", "No image matches these filters.", "Show all", this.on.reset);
      if (this.next) this.sentinel.observe(byId("state"));
      if (this.rows.length === page.images.length) this.move(0);
    } catch (error) {
      say("error", error.message, "Try again", () => { this.loading = null; this.more(); });
    }
  }

  #card(image, place) {
    const made = card(this.query.part, image, this.showsSet), tick = element("input", { type: "checkbox", tabIndex: -1, ariaLabel: "Select" });
    const quick = ["Keep", "Remove"].map((name) => element("button", { className: name.toLowerCase(), tabIndex: -1 }, name));
    made.append(tick, element("div", { className: "quick" }, ...quick));
    Object.assign(made, { role: "option", id: `image-${place}` });
    made.onclick = (event) => {
      const from = this.at;
      this.move(place);
      box.focus({ preventScroll: true });
      if (quick.includes(event.target)) this.on.act(event.target.className, image);
      else if (event.shiftKey) this.extend(from, place);
      else if (event.target === tick || event.ctrlKey || event.metaKey || this.selected.size) this.toggle();
      else this.on.act("open");
    };
    this.#tick(made, image);
    return made;
  }

  move(place) {
    box.children[this.at]?.classList.remove("current");
    this.at = Math.max(0, Math.min(place, this.rows.length - 1));
    const now = box.children[this.at];
    now?.classList.add("current");
    now?.scrollIntoView({ block: "nearest" });
    box.setAttribute("aria-activedescendant", now?.id ?? "");
    if (this.rows.length - this.at < 20) this.more();
    this.#sayTarget();
    this.on.moved();
  }

  select(chosen) {
    this.selected = new Map(chosen.map((image) => [keyOf(image), image]));
    this.rows.forEach((image, place) => this.#tick(box.children[place], image));
    this.#sayTarget();
  }

  toggle() {
    if (!this.current) return;
    if (!this.selected.delete(keyOf(this.current))) this.selected.set(keyOf(this.current), this.current);
    this.select([...this.selected.values()]);
  }

  extend(from, to) {
    this.select([...this.selected.values(), ...this.rows.slice(Math.min(from, to), Math.max(from, to) + 1)]);
  }

  // Shows what was stored, and returns the places of those images that are loaded.
  record(decisions) {
    const byKey = new Map(decisions.map((said) => [keyOf(said), said]));
    return this.rows.flatMap((image, place) => {
      const said = byKey.get(keyOf(image));
      if (!said) return [];
      mark(box.children[place], Object.assign(image, { decision: said.decision, new_label: said.label }));
      return [place];
    });
  }

  #tick(made, image) {
    made.ariaSelected = made.querySelector("input").checked = this.selected.has(keyOf(image));
  }

  #sayTarget() {
    const count = this.selected.size;
    byId("target").textContent = count ? `${images(count)} selected` : this.current?.id ?? "";
    byId("target").classList.toggle("many", count > 0);
    byId("clear").hidden = !count;
  }
}

export function say(kind, text, label, action) {
  byId("state").className = kind;
  byId("state-text").textContent = text;
  Object.assign(byId("state-action"), { hidden: !label, textContent: label, onclick: action });
}
