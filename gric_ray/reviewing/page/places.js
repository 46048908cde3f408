// Remembers where each view was left: its cards up to the last one seen, the cursor and the scroll position.

import { hashOf } from "./address.js";
import { cursor } from "./cursor.js";
import { folder } from "./folder.js";
import { grid } from "./grid.js";
import { identityOf } from "./saves.js";

const MAX_VIEWS = 12, MAX_CHARACTERS = 1_500_000;  // leaves the rest of the tab's storage to unsaved decisions

const nameOf = (query) => `${folder.version}${hashOf(query)}`;
const stored = () => JSON.parse(sessionStorage.getItem("places")) ?? [];

export const placeIn = (query) => stored().find(({ name }) => name === nameOf(query));

export function rememberPlace(query) {
  if (!cursor.image) return;
  const place = { name: nameOf(query), images: grid.seen.map(({ set, id }) => [set, id]), cursor: identityOf(cursor.image), at: cursor.at, scrollY };
  const places = [place, ...stored().filter(({ name }) => name !== place.name)].slice(0, MAX_VIEWS);
  while (JSON.stringify(places).length > MAX_CHARACTERS) places.pop();
  try {
    sessionStorage.setItem("places", JSON.stringify(places));
  } catch {  // unsaved decisions have filled the storage
    sessionStorage.removeItem("places");
  }
}

export function returnTo(place) {
  const isStillThere = cursor.moveTo([place.cursor], { scrolls: false });
  scrollTo(0, place.scrollY);
  if (!isStillThere) cursor.move(place.at);
}
