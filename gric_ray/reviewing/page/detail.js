// One image in detail: why it is here, what its numbers mean, and the images to judge it by.

import { address } from "./address.js";
import { card, dateOf, decisionInWords, frame, reasonOf } from "./cards.js";
import { cursor } from "./cursor.js";
import { byId, element, failure, number } from "./elements.js";
import { filters } from "./filters.js";
import { isAboutStrays, showsCopies } from "./folder.js";
import { identityOf, keyOf, saves } from "./saves.js";
import { ask, latest } from "./server.js";

const fetchBeside = latest((image) => ask("beside", identityOf(image)));
let shown, waiting;

function meaningOfScore(image, query) {
  if (image.part === "scores") return "The higher, the less it is like the trusted images.";
  if (image !== cursor.image || isAboutStrays(query)) return "The higher, the less it is like the rest. A typical image has 0.";
  if (query.kind === "wrong_label") return "Above 0, another label is more likely than its own.";
  return showsCopies(query) ? "The higher, the closer it is to its copy." : "Above 1, it is a far worse picture than the rest.";
}

function meaningOfPValue(p) {
  const share = p < 0.1 ? `At most 1 in ${number(Math.floor(1 / p + 1e-6))} normal images scores` : `About ${number(100 * p)}% of normal images score`;
  return `${share} this high. It is not the chance that this image is normal.`;
}

function factsOf(image) {
  const explained = (value, meaning) => [`${Number(value.toPrecision(3))} `, element("small", {}, meaning)];
  const facts = {
    Set: image.part === "trusted" ? "the trusted images" : image.set,
    Day: dateOf(image),
    Label: image.label,
    "Looks most like": image.suggested_label,
    Score: Number.isFinite(image.score) && explained(image.score, meaningOfScore(image, address.query)),
    "p-value": image.p_value && explained(image.p_value, meaningOfPValue(image.p_value)),
    Group: image.stray_group && [`${image.stray_group} `, element("small", {}, "Similar flagged images, named for the group as a whole.")],
    Decision: decisionInWords(image),
  };
  const own = image === cursor.image ? filters.choices.columns.map(([name], at) => [name, image.cells[at]]) : [];
  return [...Object.entries(facts), ...own].filter(([, value]) => value);
}

// Shows a neighbour that was opened, or else the image under the cursor.
export function drawDetail() {
  const dialog = address.dialogs.findLast(({ id }) => id === "detail"), image = dialog && (dialog.image ?? cursor.image);
  if (!image) return (shown = undefined);
  byId("detail-id").textContent = image.id;
  byId("detail-reason").textContent = reasonOf(image);
  byId("detail-facts").replaceChildren(...factsOf(image).flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, ...[value].flat())]));
  byId("detail-actions").hidden = image.part === "trusted";
  byId("detail-steps").hidden = Boolean(dialog.image);
  if (shown === keyOf(image)) return;
  shown = keyOf(image);
  byId("detail-picture").replaceChildren(frame(image, "large"));
  byId("beside").replaceChildren();
  clearTimeout(waiting);
  if (image.part !== "trusted") waiting = setTimeout(drawBeside, 200, image);  // an image that is only passed costs no search
}

async function drawBeside(image) {
  const show = (...content) => shown === keyOf(image) && byId("beside").replaceChildren(...content);
  show(element("h3", { className: "loading" }, "Looking for similar images…"));
  try {
    show(...(await fetchBeside(image)).sections.flatMap(({ title, note, images }) => [
      element("h3", {}, title),
      ...(note ? [element("p", { className: "error" }, note)] : []),
      element("div", { className: "strip" }, ...saves.learn(images).map((other) => card(other, other.set !== image.set && other.part !== "trusted"))),
    ]));
  } catch (error) {
    show(failure(error, () => drawBeside(image)));
  }
}
