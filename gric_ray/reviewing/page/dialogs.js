// One image in detail, the threshold, and the question for a new label.

import { byId, card, decisionOf, element, frame, images, keyOf, reasonOf, toast } from "./cards.js";
import { ask, latest } from "./server.js";

const fetchBeside = latest((query) => ask("beside", query)), fetchAround = latest((query) => ask("threshold", query));
let shown, waiting;

export function showDetail(part, image, columns) {
  const facts = {
    Set: image.set, Label: image.label, "Looks most like": image.suggested_label, Score: image.score?.toPrecision(3),
    Decision: decisionOf(image),
  };
  const entries = [...Object.entries(facts), ...columns.map(([name], at) => [name, image.cells[at]])];
  byId("detail-id").textContent = image.id;
  byId("detail-reason").textContent = reasonOf(image);
  byId("detail-facts").replaceChildren(
    ...entries.filter(([, value]) => value).flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
  if (shown === part + keyOf(image)) return;
  const own = (shown = part + keyOf(image));
  byId("detail-picture").replaceChildren(frame(part, image, "large"));
  byId("beside-title").textContent = "Looking for similar images…";
  byId("beside").replaceChildren();
  clearTimeout(waiting);  // an image that is only passed through costs no search
  waiting = setTimeout(async () => {
    const found = await fetchBeside({ part, set: image.set, id: image.id }).catch(({ message }) => ({ title: message, images: [] }));
    if (shown !== own) return;
    byId("beside-title").textContent = found.title;
    byId("beside").replaceChildren(...found.images.map((other) => card(found.part, other, other.set !== image.set && "flagged" in other)));
  }, 200);
}

// `choose` is given the images above the line.
export async function showThreshold(query, choose) {
  const slider = byId("slider"), text = byId("threshold-text");
  const { stops, now } = await ask("threshold", query);
  if (!stops) throw new Error("No image matches these filters.");
  Object.assign(slider, { max: stops.length - 1, value: now });
  const least = () => ({ ...query, least: stops[slider.value] });
  slider.oninput = async () => {
    const { count, above, below } = await fetchAround(least()).catch(({ message }) => toast(message) ?? { count: 0, above: [], below: [] });
    const rate = above.at(-1)?.p_value;
    text.replaceChildren(`${images(count)} with a score of ${stops[slider.value].toPrecision(3)} or more.`);
    // Rounded up, so that the image on the line stays above it.
    if (rate < 1) text.append(" To flag them: ", element("code", {}, `--false-alarm-rate ${Math.ceil(rate * 1e6) / 1e6}`));
    byId("above").replaceChildren(...above.map((image) => card(query.part, image)));
    byId("below").replaceChildren(...below.map((image) => card(query.part, image)));
  };
  byId("select-above").onclick = () => {
    byId("threshold").close();
    ask("keys", least()).then((found) => choose(found.images), ({ message }) => toast(message));
  };
  byId("threshold").showModal();
  await slider.oninput();
}

// The label, or null if the question was dismissed.
export function askForLabel(suggestion) {
  const dialog = byId("relabelling"), input = byId("new-label");
  input.value = suggestion ?? "";
  dialog.returnValue = "";
  dialog.showModal();
  input.select();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue ? input.value.trim() : null)));
}
