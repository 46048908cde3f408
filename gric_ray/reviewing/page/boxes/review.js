// The state of the review: the open suspect, its image's boxes, the selected one, and this tab's decisions to undo.

import { byId, number } from "../elements.js";
import { ask, urlOf } from "../server.js";
import { isGiven, labelOf, outcomeOf, suggestionOf } from "./box.js";

export class Review {
  suspect;
  boxes = [];
  selected;
  isWhole = false;
  isDrawing = false;
  #hasPicture = true;
  #undoable = [];

  constructor(overview, list, canvas) {
    Object.assign(this, { overview, list, canvas });
  }

  get box() { return this.boxes.find(({ key }) => key === this.selected); }

  async open(suspect) {
    const image = suspect && { version: this.overview.version, set: suspect.set, id: suspect.id };
    const [{ boxes }, hasPicture] = suspect
      ? await Promise.all([ask("boxes/image", image), this.canvas.load(urlOf("/boxes/picture", image))])
      : [{ boxes: [] }, true];
    Object.assign(this, { suspect, boxes, selected: suspect?.key, isDrawing: false });
    this.#hasPicture = hasPicture;
    this.list.update(boxes);
    this.list.mark(suspect);
    this.show();
  }

  // Saves a decision on a box of the open image. With `goesOn`, deciding the suspect opens the next undecided one.
  async decide(key, decision, { goesOn = false } = {}) {
    const { suspect } = this, before = await this.#save(suspect, key, decision);
    this.#undoable.push({ suspect, key, before });
    this.selected = this.boxes.some((box) => box.key === key) ? key : suspect.key;
    this.show();
    if (!(goesOn && key === suspect.key)) return;
    const isUndecided = (one) => !one.decision;
    const next = await this.list.beside(suspect, 1, isUndecided) ?? this.list.suspects.find(isUndecided);
    if (next) await this.open(next);
  }

  async undo() {
    if (!this.#undoable.length) return;
    const { suspect, key, before } = this.#undoable.at(-1);
    await this.#save(suspect, key, before);
    this.#undoable.pop();
    await this.open(this.list.find(suspect) ?? suspect);
  }

  show() {
    const { box, suspect, overview: { progress } } = this, suggestion = box && suggestionOf(box);
    const name = box && (isGiven(box) ? `Box ${box.box}${box.label ? `, ${box.label}` : ""}` : `New box, ${labelOf(box)}`);
    const advice = this.isDrawing ? "Drag around the object." : box && (outcomeOf(box) || (suggestion && `Suggestion: ${suggestion}.`));
    byId("title").textContent = box ? [name, box.reason].filter(Boolean).join(": ") : "No suspect matches these filters.";
    byId("where").textContent = suspect ? (this.overview.sets.length > 1 ? `${suspect.set}: ` : "") + suspect.id : "";
    byId("advice").textContent = [!this.#hasPicture && "The image's file is gone or has changed.", advice].filter(Boolean).join(" ");
    byId("stage").hidden = !suspect;
    byId("accept").disabled = !suggestion;
    byId("undo").disabled = !this.#undoable.length;
    byId("zoom").ariaPressed = this.isWhole;
    byId("draw").ariaPressed = this.isDrawing;
    Object.assign(byId("done"), { max: progress.suspects || 1, value: progress.decided });
    byId("standing").textContent = `${number(progress.decided)} of ${number(progress.suspects)} suspects decided`
      + (progress.decided === progress.suspects ? ". Next: gric-ray export DIR --copy-to DIR2 --format same" : "");
    this.canvas.show({ ...this });
  }

  async #save({ set, id }, key, decision) {
    const { before, boxes, progress } = await ask("boxes/decisions", { version: this.overview.version }, { set, id, key, ...decision });
    if (set === this.suspect?.set && id === this.suspect.id) this.boxes = boxes;
    this.overview.progress = progress;
    this.list.update(boxes);
    return before;
  }
}
