// What the page knows of the result folder: its parts, sets and days.

import { ask } from "./server.js";

const BY_SCENE = ["same_scene", "leak"];
const BY_GROUP = ["duplicate", "label_conflict", ...BY_SCENE], BY_STRAY_SCORE = [undefined, "flagged", "clean", "stray"];

export const isSearch = (query) => Boolean(query.like || query.text);
export const showsCopies = (query) => BY_GROUP.includes(query.kind) && !isSearch(query);
export const shownGroup = (image, query) => (BY_SCENE.includes(query.kind) && image.scene_group) || image.duplicate_group;
export const isAboutStrays = (query) => BY_STRAY_SCORE.includes(query.kind);
export const canLearn = (query) => isAboutStrays(query) && !isSearch(query) && [undefined, "none"].includes(query.decision);
export const setOf = ({ part, set, date }) => ({ part, set, date });

class Folder {
  async load() {
    const [described, days] = await Promise.all([ask("folder"), ask("days")]);
    Object.assign(this, described, days);
  }

  // The days that have a date, oldest first.
  get dated() { return this.days.filter(({ date }) => date); }

  partOf(query) { return this.parts.find(({ part }) => part === query.part); }

  dayOf({ part, set, date }) {
    return part === "scores" ? this.days.find((day) => day.set === this.nameOf({ part, set }) && day.date === (date ?? null)) : undefined;
  }

  // The one set in view, if there is only one.
  nameOf(query) {
    const { usual } = this.partOf(query);
    return query.set || (usual.length === 1 ? usual[0] : undefined);
  }

  // Fills in defaults. A dated set's address names its date, so that it keeps showing that day when the name is reused.
  complete(query) {
    if (!this.partOf(query)) query = this.dated.length ? { part: "scores", view: "days" } : { part: this.parts[0].part };
    const { sets, dates } = this.partOf(query), set = this.nameOf(query), date = query.date ?? dates[sets.indexOf(set)];
    return date && !query.view ? { ...query, set, date } : query;
  }

  // The same filters on another set. Groups and thresholds belong to one set, and findings to one part.
  movedTo(query, target) {
    const { view, set, date, group, least, ...filters } = query;
    return Object.fromEntries(Object.entries({ ...(target.part === query.part && filters), ...target }).filter(([, value]) => value));
  }

  // The day before or after the one in view, among those that still have their images.
  dayBeside(query, step) {
    const days = this.dated.filter((day) => day.has_images), at = days.indexOf(this.dayOf(query));
    return at < 0 ? undefined : days[at + step];
  }
}

export const folder = new Folder();
export const viewOfDay = (query, { set, date }) => folder.movedTo(query, { part: "scores", set, date });
