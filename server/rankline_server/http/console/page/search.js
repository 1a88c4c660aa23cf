// The item search: a combobox, worked with the arrow keys, Enter and Escape.

import { attempt, turns } from "./api.js";
import { fill, h, itemName } from "./dom.js";

const PAUSE_MS = 150;

export function itemSearch(onChoose) {
  const nextTurn = turns();
  const input = h("input", {
    id: "search",
    autocomplete: "off",
    spellcheck: "false",
    maxlength: 200,
    placeholder: "Search by title or id",
    role: "combobox",
    "aria-label": "Search items",
    "aria-autocomplete": "list",
    "aria-controls": "found",
    "aria-expanded": "false",
    "data-first": "",
    input: () => search(PAUSE_MS),
    click: () => popup.hidden && search(0),
    blur: close,
    keydown: pressed,
  });
  const list = h("ul", { id: "found", role: "listbox", "aria-label": "Items found" });
  const state = h("p.hint", { id: "search-state", role: "status" });
  // The box keeps the focus while an option is clicked.
  const popup = h("div.popup", { hidden: "", mousedown: (event) => event.preventDefault() }, list, state);
  let items = [];
  let active = 0;
  let isSearching = false;
  let chooseOnArrival = false;

  async function search(pause) {
    const signal = nextTurn();
    show([], "Searching…");
    [isSearching, chooseOnArrival] = [true, false];
    await new Promise((resolve) => setTimeout(resolve, pause));
    const found = await attempt("console/search", { text: input.value }, signal);
    if (signal.aborted) return;
    isSearching = false;
    if (found instanceof Error) return show([], `${found.message} Press Enter to try again.`);
    if (!found.items.length) return show([], "The live release has no such item.");
    show(found.items, found.has_more ? `More than ${found.items.length} match. These are the most popular: add a word to see others.` : "Most popular first");
    if (chooseOnArrival) choose(items[0]);
  }

  function show(found, text) {
    items = found;
    fill(list, items.map((item, place) => h("li", { id: `found-${place}`, role: "option", click: () => choose(item) }, itemName(item))));
    state.textContent = text ?? "";
    popup.hidden = !text;
    input.setAttribute("aria-expanded", !popup.hidden);
    activate(0);
  }

  function activate(place) {
    input.removeAttribute("aria-activedescendant");
    if (!items.length) return;
    active = (place + items.length) % items.length;
    [...list.children].forEach((option, at) => option.setAttribute("aria-selected", at === active));
    input.setAttribute("aria-activedescendant", `found-${active}`);
    list.children[active].scrollIntoView({ block: "nearest" });
  }

  function close() {
    nextTurn();
    show([], null);
  }

  function choose(item) {
    input.value = "";
    close();
    onChoose(item);
  }

  function pressed(event) {
    if (event.isComposing) return;
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") close();
    else if (!step && event.key !== "Enter") return;
    else if (popup.hidden) search(0);
    else if (step) activate(active + step);
    else if (items.length) choose(items[active]);
    else if (isSearching) chooseOnArrival = true;
    else search(0);
    event.preventDefault();
  }

  return h("div.finder", input, popup);
}
