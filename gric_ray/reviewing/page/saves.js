// Owns the decisions: those that the server has confirmed, and one queue of steps on their way to it.
// The queue outlives a reload. The server carries out each numbered step once, so sending it again is harmless.

import { button, counted } from "./elements.js";
import { sayUnsaved } from "./notices.js";
import { ask } from "./server.js";

const SECONDS_TO_SAVE = 60, SECONDS_TO_RETRY = 5;
const KEEPALIVE_BYTES = 60_000;  // what a browser still sends for a tab that is closing

export const identityOf = ({ part, set, id, date, version }) => ({ part, set, id, date, version });
export const keyOf = ({ part, set, id, date, version }) => JSON.stringify([part, set, id, date, version]);

class Saves {
  queue = [];
  error = null;
  #confirmed = new Map();
  #pending = new Map();
  #canUndo = false;
  #isStored = true;
  #sending;
  #retrying;

  // `on` has changed(), saved(step, outcome) and failed(step).
  start(folderName, on) {
    Object.assign(this, { on, storageKey: `saves of ${folderName}` });
    const stored = JSON.parse(sessionStorage.getItem(this.storageKey)) ?? { number: 0, queue: [] };
    // A duplicated tab starts with a copy of this storage, but must not share the other's undo.
    this.tab = stored.tab && !stored.isOpen ? stored.tab : crypto.randomUUID();
    this.number = stored.number;
    this.#setQueue(stored.queue);
    addEventListener("pageshow", () => this.#store(true));
    addEventListener("pagehide", () => {
      this.#store(false);
      if (this.queue.length) ask("steps", { tab: this.tab }, this.queue, { keepalive: true }).catch(() => {});
    });
    addEventListener("beforeunload", (event) => {
      const size = new Blob([JSON.stringify(this.queue)]).size;
      if (this.queue.length && (this.error || !this.#isStored || size > KEEPALIVE_BYTES)) event.preventDefault();
    });
    this.flush();
  }

  get canUndo() { return this.#canUndo || this.queue.length > 0; }

  confirmedOn(image) { return this.#confirmed.get(keyOf(image)) ?? { decision: null }; }
  pendingOn(image) { return this.#pending.get(keyOf(image)); }
  decisionOn(image) { return this.pendingOn(image) ?? this.confirmedOn(image); }

  // Takes the decisions from any answer of the server. One that arrives late does not replace a newer one.
  learn(images) {
    for (const image of images) {
      const { decision, new_label: label, revision } = image;
      if (revision >= (this.confirmedOn(image).revision ?? 0)) this.#confirmed.set(keyOf(image), { decision, label, revision });
    }
    return images;
  }

  // Asks what other tabs and jobs have changed. Returns the folder's version.
  async refresh(images, version) {
    const { number } = this, state = await ask("state", { tab: this.tab, version }, images.map(identityOf));
    this.learn(state.images);
    if (number === this.number && !this.queue.length) this.#canUndo = state.can_undo;
    this.on.changed();
    return state.version;
  }

  add(step) {
    this.#setQueue([...this.queue, { ...step, number: ++this.number }]);
    return this.flush();
  }

  // Resolves when the queue is empty or has failed.
  flush() {
    return (this.#sending ??= this.#send().finally(() => {
      this.#sending = null;
      if (this.queue.length && !this.error) return this.flush();
    }));
  }

  async #send() {
    clearTimeout(this.#retrying);
    const steps = this.queue;
    if (!steps.length) return;
    let answer;
    try {
      answer = await ask("steps", { tab: this.tab }, steps, { seconds: SECONDS_TO_SAVE });
    } catch (error) {
      return this.#fail(error);
    }
    this.#canUndo = answer.can_undo;
    for (const { images } of answer.steps) this.learn(images);
    this.#recover(this.queue.filter((step) => !steps.includes(step)));
    steps.forEach((step, at) => this.on.saved(step, answer.steps[at]));
  }

  #fail(error) {
    if (!this.queue.length) return;  // discarded meanwhile
    const isFirst = !this.error, count = this.queue.reduce((sum, step) => sum + (step.decisions?.length ?? 1), 0);
    this.error = error;
    this.#retrying = setTimeout(() => this.flush(), 1000 * SECONDS_TO_RETRY);
    const discard = button(`Discard ${counted(count, "decision")}`, () => this.#recover([]));
    sayUnsaved(`Not saved. ${error.message} `, button("Try again", () => this.flush()), " ", discard);
    this.on.changed();
    if (isFirst) this.on.failed(this.queue[0]);
  }

  #recover(queue) {
    this.error = null;
    sayUnsaved();
    this.#setQueue(queue);
  }

  #setQueue(queue) {
    this.queue = queue;
    this.#pending = new Map(queue.flatMap(({ decisions = [] }) => decisions.map((one) => [keyOf(one), one])));
    this.#store(true);
    this.on.changed();
  }

  #store(isOpen) {
    const write = (queue) => sessionStorage.setItem(this.storageKey, JSON.stringify({ tab: this.tab, number: this.number, queue, isOpen }));
    try {
      write(this.queue);
      this.#isStored = true;
    } catch {  // too large, so the browser will ask before the page is left
      write([]);
      this.#isStored = false;
    }
  }
}

export const saves = new Saves();
