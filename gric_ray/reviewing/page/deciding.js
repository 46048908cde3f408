// Turns keep, remove, relabel and undo into steps to save, and moves the cursor on.

import { address } from "./address.js";
import { dropCommands, Refusal } from "./commands.js";
import { cursor } from "./cursor.js";
import { shownGroup, showsCopies } from "./folder.js";
import { grid } from "./grid.js";
import { say } from "./notices.js";
import { askAboutCopies, askForLabels, askToReplace } from "./questions.js";
import { identityOf, saves } from "./saves.js";
import { ask } from "./server.js";

// The one image that a command is about. A cursor that has scrolled away comes back first, and nothing else happens.
export function imageAtHand() {
  if (address.top?.image) return address.top.image;
  if (!cursor.image) throw new Refusal("There is no image here yet.");
  if (address.top || cursor.isInView) return cursor.image;
  cursor.moveIntoView();
  throw new Refusal("The cursor was out of view, so nothing was changed. It is on the outlined image now.");
}

export const groupOf = async (image) => {
  const { part, set, date, stray_group } = image, group = shownGroup(image, address.query);
  if (!(group ?? stray_group)) throw new Refusal("This image is in no group.");
  const query = group ? { part, group } : { part, set, date, group: stray_group };
  return saves.learn((await ask("keys", query)).images);
};

// Decides on a `clicked` image; or else on the selection, or on the image at hand. A null decision makes it undecided.
export async function decide(decision, clicked) {
  const isSelection = !clicked && !address.top && cursor.selection.length > 0;
  const images = isSelection ? cursor.selection : [clicked ?? imageAtHand()];
  const advances = decision && !isSelection && !clicked && !address.top?.image, query = address.query;
  if (images[0].part === "trusted") throw new Refusal("To decide on a trusted image, review the folder of the fit.");
  await requireSaved();

  const labelOf = decision === "relabel" ? await askForLabels(images) : () => undefined;
  if (!labelOf) return;
  const decisions = images.map((image) => ({ ...identityOf(image), decision, label: labelOf(image) }));
  const replaces = images.length === 1 || !decision || (await askToReplace(decisions));
  if (replaces === null) return;
  const oneCopy = showsCopies(query) ? Boolean(decision) : await askAboutCopies(images, decision);
  if (oneCopy === null) return;

  saves.add({ decisions, one_copy: oneCopy, only_undecided: !replaces });
  if (query !== address.query) return;
  if (isSelection) cursor.select([]);
  if (advances) await advance(oneCopy && showsCopies(query) && decision !== "remove" && images[0].duplicate_group);
}

export async function decideOnGroup(decision, image) {
  await requireSaved();
  saves.add({ decisions: (await groupOf(image)).map((one) => ({ ...identityOf(one), decision })) });
}

// Waits for the answer, which moves the cursor, so that the next key acts on the image that came back.
export async function undo() {
  await requireSaved();
  await saves.add({ undo: true });
}

export function afterSave(step, { images, message, is_refused: isRefused }) {
  if (isRefused) return returnToUnsaved(step, message);
  const isOutOfView = step.undo && images.length && !cursor.moveTo(images);
  if (message) say(message + (isOutOfView ? " That is not in this view." : ""));
}

export function returnToUnsaved(step, message) {
  dropCommands();
  cursor.moveTo(step.decisions ?? []);
  if (message) say(message);
}

async function requireSaved() {
  if (saves.error) await saves.flush();
  if (saves.error) throw new Refusal("Save or discard the earlier decisions first.");
}

// Goes to the next image, or past a group of copies that is settled.
async function advance(settledGroup) {
  const next = () => grid.images.findIndex((image, place) => place > cursor.at && image.duplicate_group !== settledGroup);
  if (next() < 0 && grid.more()) {
    const { query } = address;
    await grid.more();
    dropCommands();  // they were given before the next image could be seen
    if (query !== address.query || saves.error) return;
  }
  if (next() >= 0) cursor.move(next());
}
