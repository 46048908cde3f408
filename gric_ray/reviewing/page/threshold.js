// The dialog that moves the threshold, and shows the images on each side of it.

import { address } from "./address.js";
import { card } from "./cards.js";
import { byId, counted, element, failure } from "./elements.js";
import { saves } from "./saves.js";
import { ask, latest } from "./server.js";

const slider = byId("slider"), text = byId("threshold-text"), fetchThreshold = latest((query) => ask("threshold", query));
let stops, isShown = false;

// The present view, from the slider's score up.
export function viewAboveThreshold() {
  const { text: words, like, like_set, like_date, kind, least, ...query } = address.query;
  const isFinding = ![undefined, "flagged", "clean"].includes(kind);
  return { ...query, kind: isFinding ? kind : query.part === "audit" ? "stray" : "", least: stops?.[slider.value] };
}

export function drawThreshold() {
  const wasShown = isShown;
  isShown = address.dialogs.some(({ id }) => id === "threshold");
  if (isShown && !wasShown) drawStops();
}

async function drawStops() {
  stops = undefined;
  drawSides({ above: [], below: [] }, "Loading…");
  try {
    const found = await fetchThreshold(viewAboveThreshold());
    if (!found.stops) return text.replaceChildren("No image matches these filters.");
    stops = found.stops;
    Object.assign(slider, { max: stops.length - 1, value: found.now });
    await slider.oninput();
  } catch (error) {
    text.replaceChildren(failure(error, drawStops));
  }
}

slider.oninput = async () => {
  if (!stops) return;
  byId("select-above").disabled = true;  // until the count is that of this stop
  try {
    const found = await fetchThreshold(viewAboveThreshold()), { count, rate, flagged_at_rate: flagged } = found;
    const advice = [" To flag them: ", element("code", {}, `--false-alarm-rate ${rate}`)];
    if (flagged !== count) advice.push(`, which flags ${counted(flagged, "image")} in all, with those outside this count.`);
    drawSides(found, `${counted(count, "image")} with a score of ${stops[slider.value].toPrecision(3)} or more.`, ...(rate < 1 ? advice : []));
  } catch (error) {
    drawSides({ above: [], below: [] }, failure(error, slider.oninput));
  }
};

function drawSides(found, ...words) {
  text.replaceChildren(...words);
  for (const side of ["above", "below"]) byId(side).replaceChildren(...saves.learn(found[side]).map((image) => card(image)));
  byId("select-above").disabled = !found.count;
}
