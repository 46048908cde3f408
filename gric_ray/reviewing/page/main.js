// What each key and button does.

import { byId, images, number, toast } from "./cards.js";
import { askForLabel, showDetail, showThreshold } from "./dialogs.js";
import { Filters } from "./filters.js";
import { Grid, say } from "./grid.js";
import { ask, latest } from "./server.js";

const detail = byId("detail"), undoable = [], fetchProgress = latest((query) => ask("progress", query));
const grid = new Grid({ act, moved: drawDetail, reset: () => filters.go(filters.whole) });
let filters, saving = Promise.resolve();

const isSearch = () => Boolean(filters.query.like || filters.query.text);

function drawDetail() {
  if (detail.open && grid.current) showDetail(filters.query.part, grid.current, filters.choices.columns);
}

async function drawProgress() {
  const found = await fetchProgress(filters.query).catch(() => null), { like, text } = filters.query;
  if (!found) return;  // the grid says why
  const order = ["duplicate", "leak", "label_conflict"].includes(filters.query.kind) ? "group by group" : "worst first";
  byId("count").textContent = isSearch() ? `Most like ${like ?? `“${text}”`}` : `${images(found.images)}, ${order}`;
  Object.assign(byId("done"), { max: found.flagged || 1, value: found.decided });
  const recent = found.recent ? ` · ${found.right} of the last ${found.recent} were right` : "";
  const hint = found.recent >= 20 && found.right <= 2 ? ", so you could stop" : "";
  byId("standing").textContent = `${number(found.decided)} of ${number(found.flagged)} flags decided${recent}${hint}`;
}

// One after another, so that they are stored in the order in which they were made. A card changes only once stored.
function inTurn(step) {
  saving = saving.then(step).catch(({ message }) => toast(`Not saved. ${message}`)).then(() => {
    byId("undo").disabled = !undoable.length;
    drawDetail();
    drawProgress();
  });
}

async function decide(decision, only) {
  const isOne = detail.open || !grid.selected.size, { part } = filters.query;
  const chosen = only ? [only] : isOne ? [grid.current].filter(Boolean) : [...grid.selected.values()];
  if (!chosen.length) return;
  const label = decision === "relabel" ? await askForLabel(chosen[0].suggested_label) : undefined;
  if (label === null) return;
  const decisions = chosen.map(({ set, id }) => ({ set, id, decision, label }));
  if (!only && isOne) grid.move(grid.at + 1);
  else if (!only) grid.select([]);
  inTurn(async () => {
    undoable.push({ part, before: (await ask("decisions", { part }, decisions)).before });
    grid.record(decisions);
  });
}

function back() {
  const { like, like_set, text, ...rest } = filters.query;
  filters.go(rest);
}

const actions = {
  keep: (image) => decide("keep", image),
  remove: (image) => decide("remove", image),
  relabel: () => decide("relabel"),
  undo: () => inTurn(async () => {
    if (!undoable.length) return;
    const { part, before } = undoable.at(-1);
    await ask("decisions", { part }, before);
    undoable.pop();
    grid.move(grid.record(before)[0] ?? grid.at);
  }),
  previous: () => grid.move(grid.at - 1),
  next: () => grid.move(grid.at + 1),
  toggle: () => grid.toggle(),
  clear: () => (grid.selected.size || !isSearch() ? grid.select([]) : back()),
  all: async () => grid.select(isSearch() ? grid.rows : (await ask("keys", filters.query)).images),
  async group() {
    const group = grid.current?.duplicate_group ?? grid.current?.stray_group;
    if (!group) throw new Error("This image is in no group.");
    grid.select((await ask("keys", { ...filters.whole, group })).images);
  },
  open() {
    if (!grid.current) return;
    detail.showModal();
    detail.focus();
    drawDetail();
  },
  like() {
    if (!grid.current) return;
    detail.close();
    filters.go({ ...filters.whole, like: grid.current.id, like_set: grid.current.set });
  },
  threshold: () => showThreshold(filters.query, (chosen) => grid.select(chosen)),
  help: () => byId("help").showModal(),
  search: () => byId("search").focus(),
  filters: () => byId("view").focus(),
};

async function act(name, image) {
  try {
    await actions[name](image);
  } catch ({ message }) {
    toast(message);
  }
}

const ANYWHERE = { k: "keep", r: "remove", l: "relabel", u: "undo", m: "like" };
const IN_GRID = { " ": "toggle", enter: "open", escape: "clear", a: "all", g: "group", t: "threshold", "?": "help", "/": "search", f: "filters" };

function onKey(event) {
  const key = event.key.toLowerCase(), { target } = event;
  if (event.altKey || document.querySelector("dialog[open]:not(#detail)")) return;
  if (target.closest("#filters")) return key === "escape" && byId("grid").focus();
  if (target.closest("button") && [" ", "enter"].includes(key)) return;
  const down = detail.open ? 1 : grid.columns, step = { arrowleft: -1, arrowright: 1, arrowup: -down, arrowdown: down }[key];
  const name = event.ctrlKey || event.metaKey ? key === "z" && "undo" : ANYWHERE[key] ?? (!detail.open && IN_GRID[key]);
  if (!step && !name) return;
  event.preventDefault();
  if (name) return act(name);
  const from = grid.at;
  grid.move(from + step);
  if (event.shiftKey) grid.extend(from, grid.at);
}

// Shows the folder's notes, and how the files in view differ from the trusted ones. Of many days, only the latest speak.
function drawNotes({ notes, changes }, { part, set }) {
  const inView = changes.filter((one) => part === "scores" && (set ? one.set === set : one.is_latest));
  const texts = [...notes, ...inView.map((one) => `${one.set}: ${one.text}`)];
  byId("notes").replaceChildren(...texts.map((textContent) => Object.assign(document.createElement("p"), { textContent })));
}

async function start() {
  say("loading", "Loading…");
  history.replaceState(null, "", `/${location.hash}`);  // the token is in a cookie now
  const folder = await ask("folder");
  document.title = `${folder.name} · gric-ray review`;
  byId("name").textContent = folder.name;
  filters = new Filters(folder, () => {
    drawNotes(folder, filters.query);
    byId("back").hidden = !isSearch();
    byId("count").textContent = "";
    grid.show(filters.query, filters.hasSeveralSets).then(drawProgress);
  });
  addEventListener("keydown", onKey);
  addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (button?.dataset.do) act(button.dataset.do);
    if (button && "close" in button.dataset) button.closest("dialog").close();
  });
  // Another tab may have decided meanwhile.
  addEventListener("focus", () => inTurn(async () => {
    const decided = await ask("decided", filters.whole).catch(() => null);
    if (decided) grid.record([...grid.rows.map(({ set, id }) => ({ set, id })), ...decided.images]);
  }));
  Object.entries({ "open-threshold": () => act("threshold"), "open-help": () => act("help"), back })
    .forEach(([id, action]) => (byId(id).onclick = action));
  filters.read();
  byId("grid").focus();
}

start().catch(({ message }) => say("error", message, "Try again", () => location.reload()));
