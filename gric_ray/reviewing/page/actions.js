// What each key and button does. A button names its action in `data-do`; one on a card gets that card's image.

import { address } from "./address.js";
import { Refusal } from "./commands.js";
import { cursor } from "./cursor.js";
import { decide, decideOnGroup, groupOf, imageAtHand, undo } from "./deciding.js";
import { byId } from "./elements.js";
import { folder, isSearch, setOf, viewOfDay } from "./folder.js";
import { grid } from "./grid.js";
import { withoutFilters } from "./headings.js";
import { saves } from "./saves.js";
import { ask } from "./server.js";
import { viewAboveThreshold } from "./threshold.js";

async function selectFrom(request) {
  const { query } = address, images = await request;
  if (query === address.query) cursor.select(images);
}

async function selectAll() {
  await saves.flush();  // the filter may be about decisions
  await selectFrom(isSearch(address.query) ? grid.images : ask("keys", address.query).then(({ images }) => saves.learn(images)));
}

function leaveSearch() {
  const { like, like_set, like_date, text, ...rest } = address.query;
  address.go(rest);
}

function goToDay(step) {
  const day = folder.dayBeside(address.query, step);
  if (day) address.go(viewOfDay(address.query, day));
}

// The place that an arrow key leads to.
function placeAfter(key) {
  const step = ["arrowleft", "arrowup"].includes(key) ? -1 : 1;
  return address.top || ["arrowleft", "arrowright"].includes(key) ? cursor.at + step : cursor.placeInRow(step);
}

export const actions = {
  keep: (image) => decide("keep", image),
  remove: (image) => decide("remove", image),
  relabel: () => decide("relabel"),
  undecide: () => decide(null),
  keepGroup: (image) => decideOnGroup("keep", image),
  removeGroup: (image) => decideOnGroup("remove", image),
  undo,

  arrow(key, extendsSelection) {
    if (address.top?.image) return;
    if (!address.top && !cursor.isInView) cursor.moveIntoView();
    else if (extendsSelection && !address.top) cursor.extendTo(placeAfter(key));
    else cursor.move(placeAfter(key));
  },
  previous: () => actions.arrow("arrowleft"),
  next: () => actions.arrow("arrowright"),

  toggle: () => imageAtHand() && cursor.toggle(),
  group: () => selectFrom(groupOf(imageAtHand())),
  all: selectAll,
  clear: () => cursor.select([]),
  async aboveThreshold() {
    const view = viewAboveThreshold();
    await address.close();
    address.go(view, { isNew: true });
    await selectAll();
  },

  open: () => imageAtHand() && address.open({ id: "detail" }),
  openNeighbour: (image) => address.open({ id: "detail", image }),
  threshold: () => address.open({ id: "threshold" }),
  help: () => address.open({ id: "help" }),
  close: () => address.close(),
  escape: () => (address.top ? address.close() : cursor.selection.length || !isSearch(address.query) ? cursor.select([]) : leaveSearch()),

  like() {
    const { part, set, id, date } = imageAtHand(), { text, ...query } = address.query;
    if (part === "trusted") throw new Refusal("Only a scored or audited image can be searched for.");
    address.go({ ...query, like: id, like_set: set, like_date: date }, { isNew: true });
  },
  leaveSearch,
  searchAll: () => address.go(withoutFilters(address.query), { isNew: true }),
  showAll: () => address.go(setOf(address.query), { isNew: true }),
  dropThreshold: () => address.go({ ...address.query, least: "" }),
  previousDay: () => goToDay(-1),
  nextDay: () => goToDay(1),
  days: () => address.go(folder.movedTo(address.query, { part: "scores", view: "days" })),
  search: () => byId("search").focus(),
  filters: () => byId("view").focus(),
};
