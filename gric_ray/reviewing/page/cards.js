// Builds the page's elements. Names and labels are only ever set as text.

import { address } from "./server.js";

export const byId = (id) => document.getElementById(id);
export const keyOf = (image) => JSON.stringify([image.set, image.id]);
export const number = (n) => n.toLocaleString("en");
export const images = (n) => `${number(n)} image${n === 1 ? "" : "s"}`;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function fill(select, options, value = "") {
  select.replaceChildren(...options.map(([own, text]) => new Option(text, own)));
  if (!options.some(([own]) => own === value)) select.append(new Option(value, value));
  select.value = value;
}

let fading;
export function toast(message) {
  const box = byId("toast");
  box.textContent = message;
  box.togglePopover(false);
  box.showPopover();
  clearTimeout(fading);
  fading = setTimeout(() => box.hidePopover(), 8000);
}

export function frame(part, image, size = "small") {
  const src = address("/picture", { part, set: image.set, id: image.id, size });
  const picture = element("img", { alt: "", loading: "lazy", draggable: false, src });
  picture.onerror = () => picture.replaceWith("no picture");
  return element("div", { className: "frame" }, picture);
}

export function reasonOf(image) {
  if ("p_value" in image) {
    const like = image.stray_group ? `, like ${image.stray_group}` : "";
    return `${image.flagged ? "flagged" : "not flagged"}, p = ${Number(image.p_value.toPrecision(2))}${like}`;
  }
  if (!("flagged" in image)) return "";
  const best = image.duplicate_group && !image.is_duplicate ? "the best copy" : "";
  return [best, image.reason].filter(Boolean).join("; ") || "nothing found";
}

export const decisionOf = (image) =>
  ({ keep: "kept", remove: "removed", relabel: `→ ${image.new_label}` })[image.decision] ?? "";

export function card(part, image, showsSet = false) {
  const name = showsSet ? `${image.set}: ${image.id}` : image.id;
  const caption = [element("b", {}, name), element("span", { className: "reason" }, reasonOf(image))];
  const made = element("figure", { className: `card${image.flagged ? " flagged" : ""}`, title: name },
    frame(part, image), element("span", { className: "badge" }), element("figcaption", {}, ...caption));
  mark(made, image);
  return made;
}

export function mark(made, image) {
  made.dataset.decision = image.decision ?? "";
  made.querySelector(".badge").textContent = decisionOf(image);
}
