// The item search: a combobox, worked with the arrow keys, Enter and Escape.

import { call, turns } from "./api.js";
import { byId, fill, h, itemName } from "./dom.js";

const PAUSE_MS = 150;
const input = byId("search");
const list = byId("found");
const nextTurn = turns();
let items = [];
let active = 0;
let chooseOnArrival = false;
let onChoose;

export function startSearch(chosen) {
  onChoose = chosen;
  input.addEventListener("input", () => search(PAUSE_MS));
  input.addEventListener("click", () => isOpen() || search(0));
  input.addEventListener("blur", close);
  input.addEventListener("keydown", pressed);
  // The box keeps the focus while an option is clicked.
  byId("popup").addEventListener("mousedown", (event) => event.preventDefault());
}

const isOpen = () => !byId("popup").hidden;

async function search(pause) {
  const signal = nextTurn();
  chooseOnArrival = false;
  show([], "Searching…");
  await new Promise((resolve) => setTimeout(resolve, pause));
  const found = await call("console/search", { text: input.value }, signal).catch((problem) => problem);
  if (signal.aborted) return;
  if (found instanceof Error) return show([], found.message);
  if (!found.items.length) return show([], "The live release has no such item.");
  show(found.items, "Most popular first");
  if (chooseOnArrival) choose(items[0]);
}

function show(found, state) {
  items = found;
  fill(
    list,
    items.map((item, place) =>
      h("li", { id: `found-${place}`, role: "option", click: () => choose(item) }, itemName(item)),
    ),
  );
  byId("search-state").textContent = state ?? "";
  byId("popup").hidden = !state;
  input.setAttribute("aria-expanded", isOpen());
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
  else if (!isOpen()) search(0);
  else if (step) activate(active + step);
  else if (items.length) choose(items[active]);
  else chooseOnArrival = true;
  event.preventDefault();
}
