// Owns the browser's history. The address holds the view, and each open dialog is an entry of its own.
// So reloading keeps both, and Back closes a dialog before it leaves a view.

import { byId } from "./elements.js";
import { placeNotices } from "./notices.js";

export const hashOf = (query) => `#${new URLSearchParams(Object.entries(query).filter(([, value]) => (value ?? "") !== "").sort())}`;

class Address {
  query = {};
  dialogs = [];  // each has the `id` of its element, and whatever it needs to draw itself
  #hash;
  #isAsking = false;

  // `on` has complete(query), which fills in defaults; view(isNew); and dialogs().
  start(on) {
    this.on = on;
    history.scrollRestoration = "manual";
    addEventListener("popstate", () => this.#read());
    for (const dialog of document.querySelectorAll("dialog:not(#question)")) {
      dialog.onclose = () => !dialog.open && this.top?.id === dialog.id && this.close();  // by a phone's back button
    }
    this.#read();
  }

  get top() { return this.dialogs.at(-1); }

  // A view that `isNew` starts at its top, and any other where it was left.
  go(query, { isNew = false } = {}) {
    history.pushState(null, "", hashOf(query));
    this.#read(isNew);
  }

  open(dialog) {
    this.#isAsking = dialog.id === "question";
    history.pushState({ dialogs: [...this.dialogs, dialog] }, "");
    this.#read();
  }

  close() {
    if (!this.top) return;
    this.#show(this.dialogs.slice(0, -1));
    return new Promise((resolve) => {
      addEventListener("popstate", resolve, { once: true });
      setTimeout(resolve, 2000);  // browsers drop navigations that come too quickly
      history.back();
    });
  }

  #read(isNew = false) {
    const dialogs = history.state?.dialogs ?? [];
    if (dialogs.at(-1)?.id === "question" && !this.#isAsking) return history.back();  // nothing waits for its answer now
    const query = this.on.complete(Object.fromEntries(new URLSearchParams(location.hash.slice(1)))), hash = hashOf(query);
    if (location.search || location.hash !== hash) history.replaceState(history.state, "", location.pathname + hash);  // the token is in a cookie
    if (hash !== this.#hash) {
      [this.query, this.#hash] = [query, hash];
      this.on.view(isNew);
    }
    this.#show(dialogs);
  }

  #show(dialogs) {
    this.dialogs = dialogs;
    this.#isAsking &&= this.top?.id === "question";
    for (const dialog of document.querySelectorAll("dialog[open]")) if (!dialogs.some(({ id }) => id === dialog.id)) dialog.close();
    for (const { id } of dialogs) if (!byId(id).open) byId(id).showModal();
    placeNotices(this.top ? byId(this.top.id) : document.body);
    this.on.dialogs();
  }
}

export const address = new Address();
