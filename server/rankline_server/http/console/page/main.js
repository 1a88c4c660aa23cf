// Chooses the view that the address names, and looks after the API key.

import { current } from "./address.js";
import { attempt, hasKey, setKey, turns } from "./api.js";
import { byId, empty, failure, fill, h } from "./dom.js";
import { experimentsView } from "./experiments.js";
import { itemsView } from "./items.js";
import { listsView } from "./lists.js";
import { overviewView } from "./overview.js";
import { placementsView } from "./placements.js";
import { look } from "./releases.js";

// Each makes a view: its `element`, and `show`, which fills that in for an address.
const VIEWS = { overview: overviewView, lists: listsView, placements: placementsView, items: itemsView, experiments: experimentsView };
const nextTurn = turns();
let shown = null;
let gateway = null;

async function draw() {
  const signal = nextTurn();
  const address = current();
  const name = Object.hasOwn(VIEWS, address.get("view")) ? address.get("view") : "overview";
  if (shown?.name === name) shown.wait?.(address);
  const found = await look(address.get("customer"), signal).catch((problem) => problem);
  if (signal.aborted) return;
  if (found instanceof Error) return instead(empty("The gateway did not answer", failure(found, draw)));
  if (hasKey() && !found.knows_key) return loseKey();
  gateway = found;
  byId("live").textContent = `Release ${gateway.live} is live`;
  byId("live").hidden = false;
  byId("key-button").hidden = !gateway.takes_keys;
  byId("key-button").textContent = gateway.locked ? "Enter a write key" : "Forget the key";
  const links = [...byId("views").children];
  const link = links.find((each) => each.hash === `#view=${name}`);
  for (const each of links) {
    each.hidden = (each.dataset.needs ?? gateway.kind) !== gateway.kind;
    each.ariaCurrent = each === link ? "page" : null;
  }
  if (link.hidden) {
    return instead(empty(`Release ${gateway.live} is a click model`, h("p", "It scores rows, and has no customers or lists. Send it rows with ", h("code", "POST /v1/score"), ".")));
  }
  const isNew = shown?.name !== name;
  if (isNew) fill(byId("view"), (shown = { name, ...VIEWS[name]() }).element);
  const showing = shown.show({ address, gateway, signal, again: draw });
  if (isNew && byId("key-form").hidden) byId("view").querySelector("[data-first]:not([hidden] *)")?.focus();
  await showing;
}

function instead(...content) {
  shown = null;
  fill(byId("view"), content);
}

function askForKey(reason) {
  byId("key-reason").textContent = reason;
  byId("key-form").hidden = false;
  byId("key").focus();
}

function loseKey() {
  const had = hasKey();
  setKey("");
  nextTurn();
  instead();
  askForKey(had ? "The gateway no longer knows your key. Enter another." : "This gateway needs an API key. A write key also shows customers.");
  byId("live").hidden = byId("key-button").hidden = true;
}

/** The key that works stays until another is found to. */
async function tryKey(key) {
  if (!/^[!-~]+$/.test(key)) return askForKey("A key is printable ASCII, with no spaces.");
  const found = await attempt("console/overview", {}, null, { key });
  if (found instanceof Error && found.status !== 401) return askForKey(found.message);
  if (!found.knows_key) return askForKey("This API key is not known.");
  useKey(key);
}

function useKey(key) {
  setKey(key);
  byId("key").value = "";
  byId("key-form").hidden = true;
  instead();
  draw();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  tryKey(byId("key").value.trim());
});
byId("key-button").addEventListener("click", () => {
  if (!gateway.locked) useKey("");
  else if (byId("key-form").hidden) askForKey("A write key shows customers, experiments and unserved releases, and allows changes.");
  else byId("key-form").hidden = true;
});
addEventListener("key-refused", loseKey);
addEventListener("hashchange", draw);

instead(h("p.empty", "Loading…"));
draw();
