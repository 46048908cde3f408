// The filter bar. Its state lives in the address, so that reloading and going back both work.

import { byId, element, fill, toast } from "./cards.js";
import { ask, latest } from "./server.js";

const form = byId("filters"), fetchChoices = latest((query) => ask("choices", query));
const plain = (values) => values.map((value) => [value, value]);

export class Filters {
  constructor(folder, changed) {
    Object.assign(this, { folder, changed });
    byId("search-by").hidden = !folder.has_text;
    form.onsubmit = (event) => event.preventDefault();
    form.onchange = ({ target }) => {
      if (target.id === "view") this.go(JSON.parse(target.value));
      else if (target.name) this.go({ ...this.query, [target.name]: target.value });
      else this.#search();
    };
    byId("search").onkeydown = ({ key }) => {
      if (key !== "Enter") return;
      this.#search();
      byId("grid").focus();
    };
    byId("search").oninput = ({ target }) => target.value || this.#search();
    byId("show-filters").onclick = ({ currentTarget: button }) => (button.ariaExpanded = button.ariaExpanded !== "true");
    addEventListener("popstate", () => this.read());
  }

  get part() { return this.folder.parts.find(({ part }) => part === this.query.part); }
  get hasSeveralSets() { return !this.query.set && this.part.usual.length > 1; }
  get whole() { return { part: this.query.part, set: this.query.set }; }

  go(query) {
    history.pushState(null, "", `/#${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`);
    this.read();
  }

  read() {
    const before = JSON.stringify(this.query && this.whole);
    this.query = { set: "", ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
    if (!this.part) this.query = { part: this.folder.parts[0].part, set: "" };
    if (JSON.stringify(this.whole) !== before) this.#loadChoices();
    this.#draw();
    this.changed();
  }

  #search() {
    const { name, text, like, like_set, ...rest } = this.query, by = byId("search-by").value, words = byId("search").value.trim();
    if (words !== (this.query[by] ?? "") || (!words && (name || text))) this.go({ ...rest, [by]: words });
  }

  async #loadChoices() {
    this.choices = { labels: [], new_labels: [], groups: [], columns: [] };
    this.choices = await fetchChoices(this.whole).catch((error) => toast(error.message) ?? this.choices);
    byId("columns").replaceChildren(...this.choices.columns.map(([name]) => element("select", { name: `column.${name}`, ariaLabel: name })));
    byId("labels").replaceChildren(...this.choices.new_labels.map((label) => new Option(label)));
    this.#draw();
  }

  #draw() {
    const { query, choices, folder } = this, fields = form.elements;
    const views = folder.parts.flatMap(({ part, sets, usual }) => {
      const prefix = folder.parts.length > 1 ? `${part === "audit" ? "Audit" : "Scores"}: ` : "";
      const all = usual.length > 1 ? `All ${usual.length < sets.length ? "checked " : ""}sets` : usual[0];
      const each = sets.filter((set) => usual.length > 1 || set !== usual[0]);
      return [["", all], ...plain(each)].map(([set, text]) => [JSON.stringify({ part, set }), prefix + text]);
    });
    fill(byId("view"), views, JSON.stringify(this.whole));
    fill(fields.kind, [["", "All images"], ["flagged", "Flagged"], ...this.part.kinds, ["clean", "Not flagged"]], query.kind);
    fill(fields.label, [["", "Any class"], ...plain(choices.labels)], query.label);
    fill(fields.group, [["", "Any group"], ...plain(choices.groups)], query.group);
    for (const select of [fields.label, fields.group]) select.hidden = select.length < 2;
    fields.decision.value = query.decision ?? "";
    for (const [name, values] of choices.columns) fill(fields[`column.${name}`], [["", `Any ${name}`], ...plain(values)], query[`column.${name}`]);
    if (document.activeElement !== byId("search")) byId("search").value = query.text ?? query.name ?? "";
    if (query.text || query.name) byId("search-by").value = query.text ? "text" : "name";
  }
}
