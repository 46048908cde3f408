// The endless grid of cards. It loads them, and after a decision it replaces those that have not been on screen yet.

import { card } from "./cards.js";
import { button, byId, element, failure } from "./elements.js";
import { canLearn, folder, isSearch, shownGroup, showsCopies } from "./folder.js";
import { saves } from "./saves.js";
import { ask } from "./server.js";

const box = byId("grid"), end = byId("state"), PIXELS_AHEAD = 1200;
const pairOf = ({ set, id }) => [set, id];

function commandButton(text, command, className = command) {
  const made = element("button", { className, tabIndex: -1 }, text);
  made.dataset.do = command;
  return made;
}

class Grid {
  cards = [];
  #view = null;  // the state of loading the present view; an answer for any other is dropped

  // `on` has drawn(), loaded(page) and showAll().
  start(on) {
    this.on = on;
    for (const event of ["scroll", "resize"]) addEventListener(event, () => this.#fillScreen());
  }

  get images() { return this.cards.map(({ image }) => image); }
  get isLearning() { return Boolean(this.#view) && canLearn(this.#view.query) && this.#view.query.order !== "score"; }

  // The images up to the last one that has been on screen.
  get seen() { return this.images.slice(0, this.#countSeen()); }

  clear() {
    [this.#view, this.cards] = [null, []];
    box.replaceChildren();
    end.replaceChildren();
  }

  // `earlier` are the images that the view showed when it was left, each as its set and id.
  show(query, earlier = []) {
    this.clear();
    this.#view = { query, earlier, hasMore: true, seen: 0 };
    box.classList.toggle("groups", showsCopies(query));
    return this.more();
  }

  // Resolves when the next cards are there, or have failed.
  more() {
    const view = this.#view;
    if (!view || view.hasFailed || !(view.hasMore || view.isOutranked)) return view?.loading;
    return (view.loading ??= this.#load(view));
  }

  // Ranks the images beyond those seen again.
  rerank() {
    if (!this.isLearning) return;
    this.#view.isOutranked = true;
    return this.more();
  }

  async #load(view) {
    const { query, earlier, isOutranked } = view;
    view.isOutranked = false;
    end.replaceChildren(element("span", { className: "loading" }, isSearch(query) ? "Searching the embeddings…" : "Loading…"));
    let page;
    try {
      const shown = (isOutranked ? this.seen : this.images).map(pairOf);
      page = await (earlier.length ? ask("rows", query, earlier) : ask("images", { order: "learned", ...query }, shown));
    } catch (error) {
      if (view === this.#view) this.#sayFailed(view, error, isOutranked);
      return;
    } finally {
      view.loading = null;
    }
    if (view !== this.#view) return;
    saves.learn(page.images);
    if (earlier.length) this.#restore(view, page.images);
    else this.#append(view, page, isOutranked);
    this.on.drawn();
    this.#fillScreen();
  }

  #restore(view, images) {
    const { decision } = view.query, matches = (image) => (saves.decisionOn(image).decision ?? "none") === decision;
    this.#add(decision && !showsCopies(view.query) ? images.filter(matches) : images);
    Object.assign(view, { earlier: [], seen: this.cards.length, isOutranked: true });
  }

  #append(view, page, replacesUnseen) {
    if (replacesUnseen) for (const unseen of this.cards.splice(this.#countSeen())) unseen.remove();
    const present = new Set(this.images.map((image) => JSON.stringify(pairOf(image))));
    this.#add(page.images.filter((image) => !present.has(JSON.stringify(pairOf(image)))));
    view.hasMore = Boolean(page.next);
    if (this.cards.length) end.replaceChildren(view.hasMore ? button("Show more", () => this.more()) : "That is all.");
    else end.replaceChildren("No image matches these filters. ", button("Show all", this.on.showAll));
    this.on.loaded(page);
  }

  #add(images) {
    const { query } = this.#view, isGroups = showsCopies(query), showsSet = isGroups ? folder.partOf(query).sets.length > 1 : !folder.nameOf(query);
    for (const image of images) {
      const made = Object.assign(card(image, showsSet), { role: "option", id: `image-${this.cards.length}` });
      const quick = isGroups && image.duplicate_group ? [commandButton("Keep this one", "keep")] : [commandButton("Keep", "keep"), commandButton("Remove", "remove")];
      made.append(element("input", { type: "checkbox", tabIndex: -1, ariaLabel: "Select" }), element("div", { className: "quick" }, ...quick));
      (isGroups ? this.#boxOf(image, query) : box).append(made);
      this.cards.push(made);
    }
  }

  #boxOf(image, query) {
    const group = shownGroup(image, query);
    if (!box.lastChild || shownGroup(box.lastChild.image, query) !== group) {
      const title = group === image.duplicate_group ? "Copies of one image" : "Copies and shots of one scene";
      const actions = element("div", { className: "bar" }, element("span", {}, title),
        commandButton("Keep all", "keepGroup", ""), commandButton("Remove all", "removeGroup", ""));
      box.append(element("section", { className: "group", role: "group", image }, actions));
    }
    return box.lastChild;
  }

  #sayFailed(view, error, isOutranked) {
    view.hasFailed = true;
    const retry = () => {
      Object.assign(view, { hasFailed: false, isOutranked });
      this.more();
    };
    end.replaceChildren(failure(error, retry), ...(this.cards.length ? [] : [" ", button("Show all", this.on.showAll)]));
  }

  #countSeen() {
    const view = this.#view;
    while (view && this.cards[view.seen]?.getBoundingClientRect().top < innerHeight) view.seen++;
    return view?.seen ?? 0;
  }

  #fillScreen() {
    this.#countSeen();
    if (this.#view?.isOutranked || end.getBoundingClientRect().top < innerHeight + PIXELS_AHEAD) this.more();
  }
}

export const grid = new Grid();
