// The suspects that the filters show, worst first. A decided one stays in its place until the filters change.

import { byId, button, counted, element } from "../elements.js";
import { ask, urlOf } from "../server.js";
import { outcomeOf } from "./box.js";

export class SuspectList {
  suspects = [];
  #query;
  #count = 0;
  #hasMore = false;
  #cards = new Map();

  // `on` has open(suspect) and more().
  constructor(on) {
    this.on = on;
    new IntersectionObserver(([{ isIntersecting }]) => isIntersecting && this.#hasMore && on.more()).observe(byId("list-state"));
  }

  async load(query) {
    const first = await ask("boxes/suspects", query);
    [this.#query, this.suspects, this.#count] = [query, [], first.count];
    this.#cards.clear();
    byId("suspects").replaceChildren();
    this.#append(first.suspects);
  }

  async loadMore() {
    if (this.#hasMore) this.#append((await ask("boxes/suspects", { ...this.#query, start: this.suspects.at(-1).rank + 1 })).suspects);
  }

  // The nearest suspect in a direction that passes `test`, if there is one.
  async beside(suspect, step, test = () => true) {
    for (let at = this.suspects.indexOf(suspect) + step; at >= 0; at += step) {
      if (at >= this.suspects.length) await this.loadMore();
      if (!this.suspects[at] || test(this.suspects[at])) return this.suspects[at];
    }
    return undefined;
  }

  find({ set, id, key }) { return this.suspects.find((one) => one.set === set && one.id === id && one.key === key); }

  mark(current) {
    for (const [suspect, card] of this.#cards) card.ariaSelected = suspect === current;
    this.#cards.get(current)?.scrollIntoView({ block: "nearest" });
  }

  // Takes over the decisions on one image's boxes.
  update(boxes) {
    for (const [suspect, { decision }] of boxes.map((box) => [this.find(box), box]).filter(([suspect]) => suspect)) {
      suspect.decision = decision;
      this.#showOutcome(suspect);
    }
  }

  #append(suspects) {
    for (const suspect of suspects) {
      const { set, id, key } = suspect, src = urlOf("/boxes/picture", { version: this.#query.version, set, id, key });
      const words = [element("b", { className: "reason" }, suspect.reason), element("small", {}, id), element("b", { className: "outcome" })];
      const card = element("div", { className: "suspect", role: "option", onclick: () => this.on.open(suspect) },
        element("img", { loading: "lazy", alt: "", src }), element("span", {}, ...words));
      this.#cards.set(suspect, card);
      this.#showOutcome(suspect);
      byId("suspects").append(card);
    }
    this.suspects.push(...suspects);
    this.#hasMore = suspects.length > 0 && this.suspects.length < this.#count;
    byId("list-state").replaceChildren(this.#hasMore ? button("Show more", this.on.more) : counted(this.suspects.length, "suspect"));
  }

  #showOutcome(suspect) {
    const card = this.#cards.get(suspect);
    card.classList.toggle("decided", Boolean(suspect.decision));
    card.querySelector(".outcome").textContent = outcomeOf(suspect);
  }
}
