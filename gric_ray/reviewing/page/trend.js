// A monitored folder's first view: this week beside the last, a chart of the days, and each day's verdict.

import { address, hashOf } from "./address.js";
import { byId, element, number } from "./elements.js";
import { folder, viewOfDay } from "./folder.js";

const CHARTED_DAYS = 120;
const percent = (part, whole) => (whole ? `${(100 * part / whole).toFixed(1)}%` : "–");
const row = (cellTag, cells, className = "") => element("tr", { className }, ...cells.map((cell) => element(cellTag, {}, cell)));

// An element that leads to a day's images, unless `clean` has removed them.
const linkTo = (day, properties, ...children) =>
  element("a", { ...properties, ...(day.has_images && { href: hashOf(viewOfDay(address.query, day)) }) }, ...children);

function weeks() {
  const measures = {
    "Days checked": (week) => number(week.days),
    "Abnormal days": (week) => number(week.abnormal),
    Images: (week) => number(week.scored),
    Flagged: (week) => percent(week.flagged, week.scored),
    "Strays on abnormal days": (week) => (week.strays ? `about ${number(week.strays)}` : "0"),
  };
  const titles = folder.weeks.map(({ start, end }, at) => element("span", {}, at ? "The week before" : "Latest week", element("small", {}, `${start} to ${end}`)));
  return [row("th", ["", ...titles]), ...Object.entries(measures).map(([name, of]) => row("td", [name, ...folder.weeks.map(of)]))];
}

function drawChart(days) {
  const share = (day) => day.flagged / (day.scored || 1), highest = Math.max(0.1, ...days.map(share));
  byId("bars").replaceChildren(...days.map((day) => {
    const bar = element("span"), title = `${day.date} ${day.set}: ${percent(day.flagged, day.scored)} flagged, ${day.verdict ?? "no verdict"}`;
    bar.style.height = `${(100 * share(day)) / highest}%`;
    return linkTo(day, { className: day.abnormal ? "abnormal" : "", title, ariaLabel: title, tabIndex: -1 }, bar);
  }));
  byId("chart-top").textContent = percent(highest, 1);
  byId("chart-dates").replaceChildren(...[...new Set([days[0].date, days.at(-1).date])].map((date) => element("span", {}, date)));
}

function dayRow(day) {
  const notes = [day.new_kinds && `new: ${day.new_kinds}`, day.changes, !day.has_images && "its scores were cleaned away"];
  const flagged = `${number(day.flagged)} (${percent(day.flagged, day.scored)})`;
  return row("td", [linkTo(day, {}, day.date), day.set, number(day.scored), flagged, day.verdict ?? "", notes.filter(Boolean).join("; ")], day.abnormal ? "abnormal" : "");
}

export function drawTrend() {
  const days = folder.dated;
  if (!days.length) return;
  byId("weeks").replaceChildren(...weeks());
  drawChart(days.slice(-CHARTED_DAYS));
  byId("days").replaceChildren(row("th", ["Day", "Set", "Images", "Flagged", "Verdict", ""]), ...days.reverse().map(dayRow));
}
