// Draws an image with its boxes, zoomed to the suspect, and turns drags into new corners. It stores no decision.

import { byId } from "../elements.js";
import { clipped, cornersOf, hasArea, isGiven, isRemoved, labelOf } from "./box.js";

const ZOOM_OUT = 2.6, MIN_WINDOW = 0.15;  // the window's side, against the suspect's and as a share of the image's
const HANDLES = [[0, 1], [2, 1], [0, 3], [2, 3], [0], [1], [2], [3]];  // the edges that each one moves
const MIN_DRAG = 4, HANDLE_SIDE = 10, FONT_SIZE = 13;  // in screen pixels

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export class Canvas {
  #svg = byId("canvas");
  #size = [1, 1];
  #scene = { boxes: [] };
  #drag;

  // `on` has select(key), reshape(key, corners) and draw(corners).
  constructor(on) {
    this.on = on;
    this.#svg.onpointerdown = (event) => this.#press(event);
    this.#svg.onpointermove = (event) => this.#move(event);
    this.#svg.onpointerup = (event) => this.#release(event);
    this.#svg.onpointercancel = () => this.cancelDrag();
    new ResizeObserver(() => this.#paint()).observe(this.#svg);
  }

  // Resolves to whether there is a picture. Without one, the boxes are drawn on an empty square.
  async load(url) {
    const image = Object.assign(new Image(), { src: url }), isThere = await image.decode().then(() => true, () => false);
    this.#size = isThere ? [image.naturalWidth, image.naturalHeight] : [1000, 1000];
    for (const [name, value] of Object.entries({ href: isThere ? url : "", width: this.#size[0], height: this.#size[1] })) {
      byId("photo").setAttribute(name, value);
    }
    return isThere;
  }

  // `scene` has the image's `boxes`, the `suspect`, the key of the `selected` box, `isWhole` and `isDrawing`.
  show(scene) {
    this.#scene = scene;
    this.#svg.classList.toggle("drawing", Boolean(scene.isDrawing));
    this.#svg.setAttribute("viewBox", this.#window().join(" "));
    this.#paint();
  }

  cancelDrag() {
    this.#drag = undefined;
    this.#paint();
  }

  // The window follows the audit's boxes and not the decided ones, so that it holds still while a box is edited.
  #window() {
    const { suspect, isWhole } = this.#scene, size = this.#size, margin = 0.02 * Math.max(...size);
    const shown = [suspect?.corners, suspect?.suggested_corners].filter(Boolean).map(clipped).filter(hasArea);
    const spans = size.map((side, axis) => [Math.min(...shown.map((one) => one[axis])) * side, Math.max(...shown.map((one) => one[axis + 2])) * side]);
    const wanted = isWhole || !shown.length ? Infinity : Math.max(...spans.map(([a, b]) => ZOOM_OUT * (b - a)), MIN_WINDOW * Math.max(...size));
    const sides = size.map((side) => Math.min(wanted, side + 2 * margin));
    const starts = spans.map(([a, b], axis) => Math.min(Math.max(((a + b) / 2 || 0) - sides[axis] / 2, -margin), size[axis] + margin - sides[axis]));
    return [...starts, ...sides];
  }

  #paint() {
    const { boxes, selected } = this.#scene, drag = this.#drag, pixel = 1 / (this.#svg.getScreenCTM()?.a || 1);
    const drawn = [...boxes].sort((a, b) => (a.key === selected) - (b.key === selected)).flatMap((box) => {
      const isSelected = box.key === selected, corners = (drag?.key === box.key && drag.corners) || cornersOf(box);
      const undecided = isGiven(box) ? (box.faults.length ? "faulty" : "plain") : "suggested";
      const look = isRemoved(box) ? "gone" : box.decision ? "decided" : undecided;
      const suggested = isSelected && !box.decision && box.suggested_corners;
      return [
        suggested && this.#box(suggested, "suggested", pixel, {}),
        corners && this.#box(corners, look, pixel, { key: box.key, isSelected, text: (isSelected || boxes.length < 60) && labelOf(box) }),
      ];
    });
    byId("shapes").replaceChildren(...[...drawn, drag?.corners && !drag.key && this.#box(drag.corners, "decided", pixel, {})].filter(Boolean));
  }

  #box(corners, look, pixel, { key = "", isSelected, text }) {
    const edges = clipped(corners).map((share, at) => share * this.#size[at % 2]), [x, y] = [0, 1].map((at) => Math.min(edges[at], edges[at + 2]));
    const area = { x, y, width: Math.abs(edges[2] - edges[0]), height: Math.abs(edges[3] - edges[1]) }, side = HANDLE_SIDE * pixel;
    const handle = (moved) => {
      const [across, down] = [0, 1].map((axis) => edges[moved.find((edge) => edge % 2 === axis)] ?? (edges[axis] + edges[axis + 2]) / 2);
      return shape("rect", { class: "handle", "data-edges": moved.join(" "), x: across - side / 2, y: down - side / 2, width: side, height: side });
    };
    const font = { x: x + 8 * pixel, y: y + (FONT_SIZE + 4) * pixel, "font-size": FONT_SIZE * pixel, "stroke-width": 3 * pixel };
    return shape("g", { class: `${look}${isSelected ? " selected" : ""}`, "data-key": key },
      shape("rect", { class: "outline", ...area }),
      ...(text ? [shape("text", font, text)] : []),
      ...(isSelected ? [shape("rect", { class: "grip", "data-edges": "0 1 2 3", ...area }), ...HANDLES.map(handle)] : []));
  }

  #pointOf(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.#svg.getScreenCTM().inverse());
    return [x / this.#size[0], y / this.#size[1]];
  }

  #press(event) {
    if (event.button) return;
    const { boxes, selected, isDrawing } = this.#scene, from = this.#pointOf(event), edges = event.target.dataset.edges?.split(" ").map(Number);
    const grip = isDrawing ? { edges: [2, 3], start: [...from, ...from] }
      : edges && { edges, key: selected, start: clipped(cornersOf(boxes.find(({ key }) => key === selected))) };
    this.#drag = { ...grip, from, screen: [event.clientX, event.clientY] };
    this.#svg.setPointerCapture(event.pointerId);
  }

  #move(event) {
    const drag = this.#drag;
    if (!drag?.edges || (!drag.corners && Math.hypot(event.clientX - drag.screen[0], event.clientY - drag.screen[1]) < MIN_DRAG)) return;
    const { start, edges } = drag, keepsSize = edges.length === 4;
    const shift = this.#pointOf(event).map((share, axis) => share - drag.from[axis])
      .map((by, axis) => (keepsSize ? Math.min(Math.max(by, -start[axis]), 1 - start[axis + 2]) : by));
    const [a, b, c, d] = clipped(start.map((share, at) => share + (edges.includes(at) ? shift[at % 2] : 0)));
    drag.corners = [Math.min(a, c), Math.min(b, d), Math.max(a, c), Math.max(b, d)];
    this.#paint();
  }

  #release(event) {
    const drag = this.#drag;
    this.#drag = undefined;
    if (hasArea(drag?.corners)) return drag.key ? this.on.reshape(drag.key, drag.corners) : this.on.draw(drag.corners);
    if (drag && !drag.corners) this.#selectAt(this.#pointOf(event));
    this.#paint();
  }

  // A click takes the smallest box under it, and another click the next larger one.
  #selectAt([x, y]) {
    const area = ([a, b, c, d]) => (c - a) * (d - b), holds = (one) => one && one[0] <= x && x <= one[2] && one[1] <= y && y <= one[3];
    const keys = this.#scene.boxes.filter((box) => holds(cornersOf(box))).sort((a, b) => area(cornersOf(a)) - area(cornersOf(b))).map(({ key }) => key);
    if (keys.length) this.on.select(keys[(keys.indexOf(this.#scene.selected) + 1) % keys.length]);
  }
}
