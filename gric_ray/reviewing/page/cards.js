// Draws one image: its picture, name, reason and decision.

import { element } from "./elements.js";
import { saves } from "./saves.js";
import { urlOf } from "./server.js";

export function frame(image, size = "small") {
  const { part, set, id, date, version, beside } = image;
  const src = urlOf("/picture", { part, set, id, date, version, beside, size });
  const picture = element("img", { alt: "", loading: "lazy", draggable: false, src });
  const made = element("div", { className: "frame" }, picture);
  const retry = element("button", { tabIndex: -1 }, "Try again");
  retry.onclick = (event) => {
    event.stopPropagation();
    made.replaceWith(frame(image, size));
  };
  const isNeverThere = image.has_files === false && !image.path;  // as in a service's log, or bare embeddings
  const instead = isNeverThere ? ["no picture was kept"] : ["no picture ", retry];
  picture.onerror = () => picture.replaceWith(element("span", {}, ...instead));
  return made;
}

export const dateOf = (image) => (image.part === "trusted" ? null : image.date);

export function nameOf(image, showsSet) {
  const prefix = [showsSet && image.set, dateOf(image)].filter(Boolean).join(", ");
  return prefix ? `${prefix}: ${image.id}` : image.id;
}

export function reasonOf(image) {
  if ("p_value" in image) return `${image.flagged ? "flagged" : "not flagged"}, p = ${Number(image.p_value.toPrecision(2))}`;
  if (!("flagged" in image)) return "";
  const best = image.duplicate_group && !image.is_duplicate ? "the best copy" : "";
  return [best, image.reason].filter(Boolean).join("; ") || "nothing found";
}

export function decisionInWords(image) {
  const { decision, label } = saves.decisionOn(image);
  const words = { keep: "kept", remove: "removed", relabel: `→ ${label}` }[decision];
  return saves.pendingOn(image) ? `${words ?? "undecided"}, ${saves.error ? "not saved" : "saving…"}` : words ?? "";
}

export function card(image, showsSet = false) {
  const name = nameOf(image, showsSet).split(/(?=[._])|(?<=\/)/).flatMap((piece) => [piece, element("wbr")]);  // where it may wrap
  const caption = [element("b", {}, ...name), element("span", { className: "reason" }, reasonOf(image))];
  const made = element("figure", { className: `card${image.flagged ? " flagged" : ""}`, image },
    frame(image), element("span", { className: "badge" }), element("figcaption", {}, ...caption));
  markDecision(made);
  return made;
}

// A card takes a decision's colour only once the server has stored it.
function markDecision(made) {
  const words = decisionInWords(made.image);
  if (made.shown === words) return;
  made.shown = made.querySelector(".badge").textContent = words;
  made.dataset.decision = saves.confirmedOn(made.image).decision ?? "";
  made.classList.toggle("pending", Boolean(saves.pendingOn(made.image)));
}

export const markDecisions = () => document.querySelectorAll(".card").forEach(markDecision);
export const imagesOnPage = () => [...document.querySelectorAll(".card")].map(({ image }) => image).filter(({ part }) => part !== "trusted");
