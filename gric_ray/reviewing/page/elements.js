// Builds elements and words. Names and labels are only ever set as text.

export const byId = (id) => document.getElementById(id);
export const number = (n) => Math.round(n).toLocaleString("en");
export const counted = (n, noun) => `${number(n)} ${noun}${Math.round(n) === 1 ? "" : "s"}`;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (text, onclick) => element("button", { type: "button", onclick }, text);

// Says why a request failed, with a way to repeat it.
export const failure = (error, retry) => element("span", { className: "error" }, `${error.message} `, button("Try again", retry));

export function fill(select, options, value = "") {
  select.replaceChildren(...options.map(([own, text]) => new Option(text, own)));
  if (!options.some(([own]) => own === value)) select.append(new Option(value, value));
  select.value = value;
}
