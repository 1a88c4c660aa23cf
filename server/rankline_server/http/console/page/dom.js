// Builds elements. A string is always text, never markup.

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

export const placeholder = (rows) =>
  h("div.placeholder", { "aria-hidden": "true" }, Array.from({ length: rows }, () => h("div")));

/** An item's title and id. `bdi` keeps right-to-left text from reordering what is around it. */
export function itemName(item, ...tags) {
  return h(
    "span.item",
    h(
      "span.words",
      { title: item.title ? `${item.title} (${item.id})` : item.id },
      h("bdi.title", item.title || item.id),
      item.title && h("bdi.id", item.id),
    ),
    item.available === false && h("span.tag", "unavailable"),
    ...tags,
  );
}
