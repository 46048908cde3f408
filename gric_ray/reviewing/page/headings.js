// What the page says above the grid: the day and its verdict, notes, the order, and how far the review has come.

import { address } from "./address.js";
import { byId, counted, element, failure, number } from "./elements.js";
import { folder, isAboutStrays, isSearch, setOf } from "./folder.js";
import { ask, latest } from "./server.js";

const ORDERS = { score: "worst first", group: "group by group", learned: "most likely next" };
const FILTERS = /^(kind|label|group|decision|name|least|column\..*)$/;
const fetchProgress = latest((query) => ask("progress", query)), fetchUnseen = latest((query) => ask("unseen", query));
let count, order, waiting;

export const withoutFilters = (query) => Object.fromEntries(Object.entries(query).filter(([key]) => !FILTERS.test(key)));

export function drawHeadings() {
  const { query } = address, day = !query.view && folder.dayOf(query);
  count = order = undefined;
  for (const id of ["count", "standing", "unseen", "order-note"]) byId(id).replaceChildren();
  byId("back").hidden = !isSearch(query);
  byId("search-all").hidden = !isSearch(query) || !Object.keys(query).some((key) => FILTERS.test(key));
  byId("drop-threshold").hidden = !query.least;

  byId("day").hidden = !day;
  byId("day-name").textContent = day ? [day.date, day.set].filter(Boolean).join(" · ") : "";
  Object.assign(byId("verdict"), { textContent: day?.verdict ?? "", className: day?.abnormal ? "error" : "" });
  byId("day-steps").hidden = !day?.date;
  byId("previous-day").disabled = !folder.dayBeside(query, -1);
  byId("next-day").disabled = !folder.dayBeside(query, 1);

  // Of many days, only the latest say how their files have changed.
  const latestChanges = query.part === "scores" && !query.view ? folder.changes.filter((one) => (query.set ? one.set === query.set : one.is_latest)) : [];
  const changes = day ? [day.changes && `${day.set}: ${day.changes}`, day.new_kinds && `New on this day: ${day.new_kinds}`] : latestChanges.map((one) => `${one.set}: ${one.text}`);
  byId("notes").replaceChildren(...[...folder.notes, ...changes].filter(Boolean).map((text) => element("p", {}, text)));
}

// Called with each page of images. The counts wait a moment, so that they do not slow the new order down.
export function drawOrder(page) {
  if (!order || page.order !== "similarity") byId("order-note").textContent = page.note ?? "";
  order = page.order;
  drawCount();
  drawProgressSoon();
}

export function drawProgressSoon() {
  clearTimeout(waiting);
  waiting = setTimeout(drawProgress, 100);
}

function drawCount() {
  const { like, text, kind, least } = address.query;
  if (like || text) return byId("count").replaceChildren(`Most like ${like ?? `“${text}”`}`);
  if (count === undefined || !order) return;
  const goesOn = order === "learned" && kind === "stray" && !least ? ", plus unflagged images that may be strays" : "";
  byId("count").replaceChildren(`${counted(count, "image")}, ${ORDERS[order]}${goesOn}`);
}

async function drawProgress() {
  const { query } = address;
  if (query.view) return;
  try {
    const found = await fetchProgress(query);
    if (query !== address.query) return;
    count = found.images;
    drawCount();
    Object.assign(byId("done"), { max: found.flagged || 1, value: found.decided });
    const recent = found.recent ? ` · you agreed with ${found.right} of the last ${found.recent}` : "";
    const hint = !isAboutStrays(query) && found.recent >= 20 && found.right <= 2 ? ", so you could stop" : "";
    byId("standing").textContent = `${number(found.decided)} of ${number(found.flagged)} flags decided${recent}${hint}`;
    const { unseen } = isAboutStrays(query) ? await fetchUnseen(setOf(query)) : {};
    if (query === address.query) byId("unseen").textContent = unseen ? unseenInWords(unseen) : "";
  } catch (error) {
    if (query === address.query) byId("standing").replaceChildren(failure(error, drawProgress));
  }
}

function unseenInWords({ strays, next, among_next: soon }) {
  if (strays < 0.5) return "Probably no stray is still unseen, so you could stop.";
  const about = (n) => Number(n.toPrecision(2)), left = `About ${counted(about(strays), "stray")} may still be unseen`;
  if (soon < 1) return `${left}, but the next ${next} images are unlikely to have one, so you could stop.`;
  return strays - soon < 1 ? `${left}.` : `${left}, ${number(about(soon))} of them among the next ${next} images.`;
}
