// The filter bar. It shows the address, and changes it.

import { address } from "./address.js";
import { cursor } from "./cursor.js";
import { byId, element, failure, fill } from "./elements.js";
import { canLearn, folder, setOf } from "./folder.js";
import { say } from "./notices.js";
import { ask, latest } from "./server.js";

const form = byId("filters"), search = byId("search"), fetchChoices = latest((query) => ask("choices", query));
const NO_CHOICES = { labels: [], new_labels: [], groups: [], columns: [] };
const plain = (values) => values.map((value) => [value, value]);
const viewValue = ({ part, set, date, view }) => JSON.stringify(view ? { part, view } : { part, set: set || undefined, date: date || undefined });

function views() {
  const ofParts = folder.parts.flatMap(({ part, sets, dates, usual }) => {
    const prefix = folder.parts.length > 1 ? `${part === "audit" ? "Audit" : "Scores"}: ` : "";
    const all = usual.length > 1 ? [[viewValue({ part }), `${prefix}All ${usual.length < sets.length ? "checked " : ""}sets`]] : [];
    const undated = sets.filter((_, at) => !dates[at]);
    return [...all, ...undated.map((set) => [viewValue({ part, set }), prefix + set])];
  });
  const days = folder.dated.filter((day) => day.has_images).reverse();
  const trend = folder.dated.length ? [[viewValue({ part: "scores", view: "days" }), "Day by day"]] : [];
  return [...trend, ...ofParts, ...days.map(({ set, date }) => [viewValue({ part: "scores", set, date }), `${date} ${set}`])];
}

class Filters {
  choices = NO_CHOICES;
  #choicesOf;

  start() {
    let isStepping = false;  // arrow keys step through a list, which then keeps the focus
    byId("search-by").hidden = !folder.has_text;
    form.onsubmit = (event) => event.preventDefault();
    form.onpointerdown = () => (isStepping = false);
    form.onkeydown = ({ key, target }) => {
      isStepping = key.startsWith("Arrow");
      if (target !== search || key !== "Enter") return;
      this.#search();
      cursor.focus();
    };
    form.onchange = ({ target }) => {
      if (target.id === "view") address.go(folder.movedTo(address.query, JSON.parse(target.value)));
      else if (target.name) address.go({ ...address.query, ...(target.name === "kind" && { least: "" }), [target.name]: target.value }, { isNew: true });
      else this.#search();
      if (target.id === "search-by" && !search.value) search.focus();
      else if (target !== search && !isStepping) cursor.focus();
    };
    search.oninput = () => search.value || this.#search();
    byId("show-filters").onclick = ({ currentTarget: button }) => (button.ariaExpanded = button.ariaExpanded !== "true");
  }

  draw() {
    const { query } = address, wanted = JSON.stringify([folder.version, setOf(query)]);
    if (!query.view && wanted !== this.#choicesOf) {
      [this.#choicesOf, this.choices] = [wanted, NO_CHOICES];
      this.#loadChoices();
    }
    const { choices } = this, fields = form.elements;
    fill(byId("view"), views(), viewValue({ ...query, set: folder.nameOf(query) }));
    fill(fields.kind, [["", "All images"], ["flagged", "Flagged"], ...folder.partOf(query).kinds, ["clean", "Not flagged"]], query.kind);
    fill(fields.label, [["", "Any class"], ...plain(choices.labels)], query.label);
    fill(fields.group, [["", "Any group"], ...plain(choices.groups)], query.group);
    for (const select of [fields.label, fields.group]) select.hidden = select.length < 2;
    fields.decision.value = query.decision ?? "";
    Object.assign(fields.order, { value: query.order === "score" ? "score" : "", hidden: !canLearn(query) });
    const asked = Object.keys(query).filter((key) => key.startsWith("column.")).map((key) => [key.slice("column.".length), []]);
    this.#drawColumns(new Map([...asked, ...choices.columns]));
    if (document.activeElement !== search) search.value = query.text ?? query.name ?? "";
    if (query.text || query.name) byId("search-by").value = query.text ? "text" : "name";
  }

  #drawColumns(columns) {
    const box = byId("columns"), names = [...columns.keys()];
    if (String([...box.children].map((select) => select.ariaLabel)) !== String(names)) {
      box.replaceChildren(...names.map((name) => element("select", { name: `column.${name}`, ariaLabel: name })));
    }
    for (const select of box.children) {
      fill(select, [["", `Any ${select.ariaLabel}`], ...plain(columns.get(select.ariaLabel))], address.query[select.name]);
    }
  }

  #search() {
    const { name, text, like, like_set, like_date, ...rest } = address.query, by = byId("search-by").value, words = search.value.trim();
    if (words !== (address.query[by] ?? "") || (!words && (name || text))) address.go({ ...rest, [by]: words }, { isNew: Boolean(words) });
  }

  async #loadChoices() {
    try {
      this.choices = await fetchChoices(setOf(address.query));
    } catch (error) {
      return say(failure(error, () => this.#loadChoices()));
    }
    byId("labels").replaceChildren(...this.choices.new_labels.map((label) => new Option(label)));
    this.draw();
  }
}

export const filters = new Filters();
