// The messages at the foot of the page: one that fades, and one that stays while decisions are not saved.

import { byId } from "./elements.js";

const box = byId("toast"), message = byId("message"), unsaved = byId("unsaved");
let fading, topmost = document.body;

export function say(...content) {
  message.replaceChildren(...content);
  clearTimeout(fading);
  if (content.length) fading = setTimeout(say, 8000);
  placeNotices(topmost);
}

export function sayUnsaved(...content) {
  unsaved.replaceChildren(...content);
  placeNotices(topmost);
}

// Nothing outside the topmost dialog can be clicked, so the messages move into it.
export function placeNotices(parent) {
  if (box.parentNode !== (topmost = parent)) parent.append(box);
  box.togglePopover(message.hasChildNodes() || unsaved.hasChildNodes());
}
