// Builds elements. A string is always text, never markup.

import { addressOf } from "./address.js";

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(2).filter((child) => child || child === 0);

/** `h("p.hint", {title: "…"}, "text")`. Empty children and attributes are left out. */
export function h(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...present(children));
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const notice = (tone, ...children) =>
  h(`p.notice.${tone}`, { role: tone === "error" && "alert" }, ...children);

export const empty = (heading, ...children) => h("div.empty", h("h2", heading), ...children);

export const button = (kind, label, click) => h(`button${kind}`, { type: "button", click }, label);

export const failure = (problem, retry) =>
  h("div.failure", notice("error", problem.message), button("", "Try again", retry));

export const card = (title, aside, ...children) =>
  h("section.card.panel", h("header", h("h2", title), aside && h("span.aside", aside)), ...children);

export const field = (label, control) => h("label.field", h("span", label), control);

/** `options` are pairs of a value and its label. */
export function select(id, options, value, change) {
  const element = h("select", { id, change: change && (() => change(element.value)) }, options.map(([its, label]) => h("option", { value: its }, label)));
  element.value = value;
  return element;
}

/** `headings` that start with "#" are of numbers. */
export function table(label, headings, rows) {
  const cell = (tag, place, ...content) => h(headings[place].startsWith("#") ? `${tag}.number` : tag, ...content);
  return h(
    "table",
    { "aria-label": label },
    h("thead", h("tr", headings.map((text, place) => cell("th", place, { scope: "col" }, text.replace("#", ""))))),
    h("tbody", rows.map(({ cells, ...attributes }) => h("tr", attributes, cells.map((each, place) => cell("td", place, [each]))))),
  );
}

const MOMENT = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "short", timeZone: "UTC" });

export const moment = (time) => `${MOMENT.format(new Date(time))} UTC`;

export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;

export const placeholder = (rows) =>
  h("div.placeholder", { "aria-hidden": "true" }, Array.from({ length: rows }, () => h("div")));

/** An item's title and id. `bdi` keeps right-to-left text from reordering what is around it. */
export function itemName(item, ...tags) {
  return h(
    "span.item",
    h(
      "span.words",
      { title: item.title ? `${item.title} (${item.id})` : item.id },
      h("a.title", { href: addressOf({ view: "items", id: item.id }), tabindex: -1 }, h("bdi", item.title || item.id)),
      item.title && h("bdi.id", item.id),
    ),
    item.unknown && h("span.tag.warning", "unknown item"),
    item.available === false && h("span.tag", "unavailable"),
    ...tags,
  );
}
