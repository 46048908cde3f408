// Starts the box review, and turns keys, clicks and drags into commands. They run one at a time, in the order given.

import { byId, element, fill, number } from "../elements.js";
import { ask } from "../server.js";
import { changed, isGiven, labelOf, suggestionOf } from "./box.js";
import { Canvas } from "./canvas.js";
import { SuspectList } from "./list.js";
import { Review } from "./review.js";

const KEYS = {
  a: "accept", enter: "accept", k: "keep", r: "remove", delete: "remove", backspace: "remove", l: "relabel", n: "draw", z: "zoom",
  c: "undecide", u: "undo", "?": "help", escape: "escape", arrowdown: "next", arrowright: "next", arrowup: "previous", arrowleft: "previous",
};
const QUICK_CLASSES = 9, CLASS_BUTTONS = 4;

let review, queue = Promise.resolve(), failures = 0;

// After a failure, the commands that were waiting are dropped: they were meant for a suspect that never opened.
function run(command) {
  const failuresBefore = failures;
  queue = queue.then(async () => {
    if (failures !== failuresBefore) return;
    byId("problem").hidden = true;
    await command();
  }).catch((error) => {
    failures += 1;
    Object.assign(byId("problem"), { hidden: false, textContent: `That was not carried out. ${error.message}` });
    review?.show();
  });
}

const decide = (decision, goesOn = true) => review.box && review.decide(review.selected, decision, { goesOn });
const relabel = (label) => label && review.box && decide(changed(review.box, { label }));
const showWith = (state) => Object.assign(review, state).show();

async function step(direction) {
  const next = await review.list.beside(review.suspect, direction);
  if (next) await review.open(next);
}

function askForClass() {
  const dialog = byId("question"), input = Object.assign(byId("new-label"), { value: "" });
  Object.assign(dialog, { returnValue: "" }).showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      const typed = input.value.trim(), { classes } = review.overview;
      const known = classes.find((name) => name === typed) ?? classes.find((name) => name.toLowerCase() === typed.toLowerCase());
      resolve(dialog.returnValue === "yes" && (known ?? typed));
    };
  });
}

const COMMANDS = {
  accept: () => review.box && suggestionOf(review.box) && decide({ decision: "accept" }),
  keep: () => review.box && decide({ decision: isGiven(review.box) ? "keep" : "remove" }),
  remove: () => decide({ decision: "remove" }),
  relabel: async () => review.box && relabel(await askForClass()),
  undecide: () => review.box?.decision && decide({ decision: null }, false),
  undo: () => review.undo(),
  next: () => step(1),
  previous: () => step(-1),
  draw: () => review.suspect && showWith({ isDrawing: !review.isDrawing }),
  zoom: () => showWith({ isWhole: !review.isWhole }),
  escape: () => { review.canvas.cancelDrag(); showWith({ isDrawing: false, selected: review.suspect?.key }); },
  help: () => byId("help").showModal(),
};

function addDrawn(corners) {
  const { box, overview } = review, label = (box && labelOf(box)) ?? overview.classes[0];
  review.isDrawing = false;
  // An object that was never drawn gets its box this way.
  if (box && isGiven(box) && !box.corners) return decide(changed(box, { corners }), false);
  return review.decide(`new-${crypto.randomUUID()}`, { decision: "add", label, corners });
}

function onKey(event) {
  const key = event.key.toLowerCase(), isUndo = key === "z" && (event.ctrlKey || event.metaKey);
  const isForElement = event.target.matches("select") || (key === "enter" && event.target.matches("button, a"));
  if (!review || document.querySelector("dialog[open]") || isForElement || (!isUndo && (event.ctrlKey || event.metaKey || event.altKey))) return;
  const name = isUndo ? "undo" : KEYS[key], label = /^[1-9]$/.test(key) && review.overview.classes[key - 1];
  if (!(name || label)) return;
  event.preventDefault();
  if (!event.repeat || name === "next" || name === "previous") run(label ? () => relabel(label) : COMMANDS[name]);
}

async function showFiltered() {
  const filters = Object.fromEntries([...new FormData(byId("choices"))].filter(([, value]) => value));
  history.replaceState(null, "", `/#${new URLSearchParams(filters)}`);  // the token is in a cookie
  await review.list.load({ ...filters, version: review.overview.version });
  await review.open(review.list.suspects.find(({ decision }) => !decision) ?? review.list.suspects[0]);
}

function describeFolder({ name, notes, sets, classes, faults, flagged_images: flagged, progress }) {
  const { set, fault, label, state } = byId("choices").elements, asked = new URLSearchParams(location.hash.slice(1));
  const offer = (select, any, options) => fill(select, [["", any], ...options], asked.get(select.name) ?? "");
  byId("name").textContent = name;
  byId("notes").replaceChildren(...notes.map((note) => element("p", {}, note)));
  byId("to-images").textContent = `Whole images (${number(flagged)} flagged)`;
  offer(set, "All sets", sets.map((one) => [one, one]));
  offer(fault, "Any fault", faults.filter(([key]) => key in progress.faults).map(([key, title]) => [key, `${title} (${number(progress.faults[key])})`]));
  offer(label, "Any class", classes.toSorted().map((one) => [one, one]));
  [set.hidden, state.value] = [sets.length < 2, asked.get("state") ?? ""];
  byId("labels").replaceChildren(...classes.map((one) => new Option(one)));
  byId("classes").replaceChildren(...classes.slice(0, classes.length > 1 ? CLASS_BUTTONS : 0).map((one, at) =>
    element("button", { title: one, onclick: () => run(() => relabel(one)) }, element("kbd", {}, at + 1), ` ${one}`)));
  byId("help").querySelector("dl").append(...classes.slice(0, QUICK_CLASSES).flatMap((one, at) => [element("dt", {}, at + 1), element("dd", {}, one)]));
}

run(async () => {
  const overview = await ask("boxes/overview");
  const list = new SuspectList({ open: (suspect) => run(() => review.open(suspect)), more: () => run(() => list.loadMore()) });
  const canvas = new Canvas({
    select: (selected) => run(() => showWith({ selected })),
    reshape: (key, corners) => run(() => key === review.selected && decide(changed(review.box, { corners }), false)),
    draw: (corners) => run(() => addDrawn(corners)),
  });
  review = new Review(overview, list, canvas);
  describeFolder(overview);
  await showFiltered();
});

addEventListener("keydown", onKey);
byId("choices").onchange = ({ target }) => { target.blur(); run(showFiltered); };
document.addEventListener("click", ({ target, detail }) => {
  const button = target.closest("footer button, header button");
  if (detail) button?.blur();  // or Enter would press it again
  if (button?.dataset.do) run(COMMANDS[button.dataset.do]);
});
