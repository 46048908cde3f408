// Asks before a decision would do more than it seems to. Each function gives null if the user cancels.

import { address } from "./address.js";
import { dropCommands } from "./commands.js";
import { byId, counted, element } from "./elements.js";
import { setOf } from "./folder.js";
import { saves } from "./saves.js";
import { ask } from "./server.js";

const dialog = byId("question"), input = byId("new-label");

// `answers` are pairs of a button's text and its value. With `typed`, there is a text field that starts with it.
async function question(text, answers, typed) {
  dropCommands();
  byId("question-text").textContent = text;
  Object.assign(input, { hidden: typed === undefined, disabled: typed === undefined, value: typed ?? "" });
  byId("answers").replaceChildren(...answers.map(([words], at) => element("button", { value: at, formNoValidate: at > 0 }, words)));
  dialog.returnValue = "";
  address.open({ id: "question" });
  input.select();
  await new Promise((resolve) => (dialog.onclose = resolve));
  if (address.top?.id === "question") await address.close();
  return dialog.returnValue ? answers[dialog.returnValue][1] : null;
}

// Returns a function from an image to its new label.
export async function askForLabels(images) {
  const suggested = new Set(images.map((image) => image.suggested_label)), [first] = suggested;
  const eachOwn = suggested.size > 1 && [...suggested].every(Boolean) ? [["Give each its own suggestion", "each"]] : [];
  const text = `New label for ${images.length > 1 ? counted(images.length, "image") : images[0].id}`;
  const answer = await question(text, [["Relabel", "typed"], ...eachOwn], suggested.size === 1 ? first ?? "" : "");
  if (answer !== "typed") return answer && ((image) => image.suggested_label);
  const { label, typed, similar } = await ask("label", { ...setOf(images[0]), version: images[0].version, typed: input.value });
  const answers = [...similar.map((one) => [`Use “${one}”`, one]), [`Make the new class “${typed}”`, typed]];
  const chosen = label ?? (await question(`There is no class “${typed}”.`, answers));
  return chosen && (() => chosen);
}

// Whether decisions on many images may replace other ones.
export function askToReplace(decisions) {
  const differs = (one, { decision, label }) => decision && (decision !== one.decision || (label ?? undefined) !== one.label);
  const count = decisions.filter((one) => differs(one, saves.decisionOn(one))).length;
  if (!count) return false;
  const text = `${count.toLocaleString("en")} of these ${counted(decisions.length, "image")} ${count > 1 ? "have" : "has"} another decision already.`;
  return question(text, [["Leave those as they are", false], ["Replace them", true]]);
}

// Whether to leave exactly one copy of each image, where the decision alone would export none or two.
export function askAboutCopies(images, decision) {
  const isExported = (image) => (saves.decisionOn(image).decision ?? (image.flagged ? "remove" : "keep")) !== "remove";
  const subject = images.length > 1 ? "Some of these images have" : "This image has";
  if (decision === "remove" && images.some((image) => image.duplicate_group && isExported(image))) {
    return question(`${subject} copies that the export leaves out. Should one of them be kept instead?`, [["Keep one copy", true], ["Keep none", false]]);
  }
  if (decision && decision !== "remove" && images.some((image) => image.is_duplicate && !isExported(image))) {
    return question(`${subject} a better copy, which is exported too.`, [["Keep only this copy", true], ["Keep this copy too", false]]);
  }
  return false;
}
