// Starts the page, and connects its parts.

import { actions } from "./actions.js";
import { address } from "./address.js";
import { imagesOnPage, markDecisions } from "./cards.js";
import { dropCommands } from "./commands.js";
import { cursor } from "./cursor.js";
import { afterSave, returnToUnsaved } from "./deciding.js";
import { drawDetail } from "./detail.js";
import { byId, counted, failure } from "./elements.js";
import { filters } from "./filters.js";
import { folder } from "./folder.js";
import { grid } from "./grid.js";
import { drawHeadings, drawOrder, drawProgressSoon } from "./headings.js";
import { listenToInput } from "./input.js";
import { say } from "./notices.js";
import { placeIn, rememberPlace, returnTo } from "./places.js";
import { saves } from "./saves.js";
import { drawThreshold } from "./threshold.js";
import { drawTrend } from "./trend.js";

const SECONDS_BETWEEN_CHECKS = 5;
let shownQuery, placeToReturnTo, topDialog, isChecking = false;

function drawView(isNew) {
  if (shownQuery) rememberPlace(shownQuery);
  const query = (shownQuery = address.query);
  dropCommands();
  grid.clear();
  cursor.reset();
  scrollTo(0, 0);
  document.body.classList.toggle("days", Boolean(query.view));
  filters.draw();
  drawHeadings();
  placeToReturnTo = isNew ? undefined : placeIn(query);
  if (query.view) drawTrend();
  else grid.show(query, placeToReturnTo?.images);
}

function drawCards() {
  if (placeToReturnTo) returnTo(placeToReturnTo);
  placeToReturnTo = undefined;
  cursor.draw();
}

function drawDialogs() {
  drawDetail();
  drawThreshold();
  if (topDialog !== (topDialog = address.top?.id)) cursor.focus();
}

function drawDecisions() {
  markDecisions();
  drawDetail();
  byId("undo").disabled = !saves.canUndo;
  byId("saving").textContent = saves.queue.length ? `${counted(saves.queue.length, "step")} ${saves.error ? "not saved" : "saving…"}` : "";
}

function onSaved(step, outcome) {
  afterSave(step, outcome);
  if (!grid.rerank()) drawProgressSoon();
}

// Another tab may have decided meanwhile, or a job may have changed the folder.
async function checkForChanges() {
  if (document.hidden || isChecking) return;
  isChecking = true;
  try {
    if ((await saves.refresh(imagesOnPage(), folder.version)) === folder.version) return;
    await folder.load();
    await saves.flush();
    shownQuery = undefined;
    drawView(true);
    say("A job has changed this folder, so the page shows its new result.");
  } catch {  // the next save or page says what is wrong
  } finally {
    isChecking = false;
  }
}

async function start() {
  try {
    await folder.load();
  } catch (error) {
    return byId("state").replaceChildren(failure(error, start));
  }
  document.title = `${folder.name} · gric-ray review`;
  byId("name").textContent = folder.name;
  grid.start({ drawn: drawCards, loaded: drawOrder, showAll: actions.showAll });
  cursor.start(drawDetail);
  filters.start();
  saves.start(folder.folder, { changed: drawDecisions, saved: onSaved, failed: returnToUnsaved });
  address.start({ complete: (query) => folder.complete(query), view: drawView, dialogs: drawDialogs });
  listenToInput();
  addEventListener("pagehide", () => shownQuery && rememberPlace(shownQuery));
  addEventListener("focus", checkForChanges);
  setInterval(checkForChanges, 1000 * SECONDS_BETWEEN_CHECKS);
  checkForChanges();
  cursor.focus();
}

start();
byId("to-boxes").hidden = location.pathname === "/";  // the boxes of a box audit have the first page
